"""Cores, memory and files. Nothing here is particular to Isomap."""
