"""The service and the `isomap` command."""
