"""The computations that the command runs directly, and the server runs in child processes.

Slow imports are inside the functions, so that the server process never loads them.
"""
