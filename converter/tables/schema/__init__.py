"""What a table's columns and cells mean: features, ids and labels; numbers and categories."""
