import os
import subprocess
import sys

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra

from converter.fitting.shortest_paths import (
    compute_all_pairs_compiled,
    compute_from_sources_compiled,
)
from converter.system.execution import ExecutionContext


def make_random_graph(seed, vertex_count, extra_edge_count, is_connected):
    """Return a random chain plus extra edges, with widely varying and partly equal lengths."""
    rng = np.random.default_rng(seed)
    chain = rng.permutation(vertex_count)[: vertex_count if is_connected else vertex_count // 2 + 1]
    sources = np.append(chain[:-1], rng.integers(vertex_count, size=extra_edge_count))
    targets = np.append(chain[1:], rng.integers(vertex_count, size=extra_edge_count))
    lengths = rng.choice([1e-300, 1, 1, 2, *rng.lognormal(0, 3, 20)], len(sources))
    graph = coo_array((lengths, (sources, targets)), shape=(vertex_count, vertex_count)).tocsr()
    return graph.maximum(graph.T)


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(2, 300), st.integers(0, 900), st.booleans())
def test_compiled_searches_match_scipy(seed, vertex_count, extra_edge_count, is_connected):
    graph = make_random_graph(seed, vertex_count, extra_edge_count, is_connected)
    expected, sources = dijkstra(graph), np.arange(0, vertex_count, 7)
    context = ExecutionContext()
    actual = compute_from_sources_compiled(graph, sources, np.float64, context)
    np.testing.assert_allclose(actual, expected[sources].T, rtol=1e-13)
    if is_connected:
        actual = compute_all_pairs_compiled(graph, np.float64, context)
        np.testing.assert_allclose(actual, expected, rtol=1e-13)


def test_small_fit_skips_numba_and_kernels_run_without_cache():
    script = """
import sys, numpy as np
from converter import FastIsomap
FastIsomap(n_neighbors=10).fit(np.random.default_rng(0).random((1000, 2)))
assert "numba" not in sys.modules
from converter.fitting import kernels
out = np.empty(1)
kernels.multiply_squared(np.array([[2.0, 3.0]]), np.ones(2), out)
assert out == 13 and kernels.multiply_squared.stats.cache_path is None
"""
    # With only this locator and no NUMBA_CACHE_DIR, Numba has no writable cache directory.
    environment = os.environ | {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    environment.pop("NUMBA_CACHE_DIR", None)
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
