"""The store: the directory of model versions that all workers and replicas share."""
