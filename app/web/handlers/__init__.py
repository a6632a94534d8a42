"""One `RequestHandler` for each kind of request that runs a model, and their common flow."""
