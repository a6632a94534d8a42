"""Neighbor searches outside the graph: scikit-learn's, for tied rows, and one for sparse rows."""
