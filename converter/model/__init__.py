"""The fitted type and its parts. They check themselves, and run nothing."""
