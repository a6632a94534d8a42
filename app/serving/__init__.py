"""The models that a worker has loaded, their descriptions, and dynamic batching."""
