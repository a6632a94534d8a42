"""The HTTP routes, one module per topic. A route parses its request, makes one call and returns.

The docstring of a route's function is its description on the /docs page.
"""
