"""Comparison and alignment of two versions of a model.

`changes` computes the reports that `schema` defines. The server imports only `schema`, which needs
neither SciPy nor scikit-learn.
"""
