"""The Numba source of the kernels. `python -m converter.kernels.source` compiles it.

The object code is linked into processes that do not import Numba. It therefore uses no Numba
runtime: no array allocation, no exceptions and no reference counts, only libc and libm. It also
avoids `:=`, which Numba 0.68 fails to type on Python 3.14.
"""
