"""The HTTP server.

A request passes through `middleware/`, which sends it to one of the `routes/`. The routes that run
a model create one of the `handlers/`, and FastAPI serves the others.
"""
