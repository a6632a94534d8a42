import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from converter.model.finite import all_finite


@given(arrays.arrays(arrays.floating_dtypes(), arrays.array_shapes(min_side=0)), st.booleans())
def test_all_finite_matches_numpy(values, is_strided):
    values = values.T[::2] if is_strided else values
    assert all_finite(values) == np.isfinite(values).all()
