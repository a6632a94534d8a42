import numpy as np
import pytest
from scipy.spatial import procrustes

from converter import FastIsomap, IsomapError
from converter.diagnostics import sweep
from tests.manifolds import make_cube, make_roll, unroll_points


@pytest.mark.parametrize(
    ("over", "count", "seed"),
    [("n_neighbors", 600, 0), ("n_neighbors", 1_200, 1), ("radius", 900, 2)],
)
def test_recommended_value_unrolls_roll(over, count, seed):
    points = make_roll(count, seed)
    result = sweep(points, over)
    assert result.n_components == 2
    assert result.trials[-1].short_circuits > 0
    isomap = FastIsomap(**{"n_neighbors": None, over: result.recommended})
    assert (
        procrustes(unroll_points(points), isomap.fit_transform(points))[2] < 0.01
    )  # 0.4 if folded


def test_trials_are_sorted_by_value():
    result = sweep(make_roll(600), values=[40, 2, 7], metric="euclidean")
    assert [trial.value for trial in result.trials] == [2, 7, 40]
    assert [trial.parts > 1 for trial in result.trials] == [True, False, False]
    assert result.recommended == 7


def test_reason_reports_when_every_value_has_defects():
    two_clusters = np.vstack([make_cube(60), make_cube(60) + 9])
    assert "No value connects" in sweep(two_clusters).reason
    assert "No value connects" in sweep(two_clusters, "radius", [0]).reason
    assert "has short circuits. This" in sweep(make_roll(600), values=[30, 40]).reason


def test_sweep_prefers_disconnected_outlier_to_short_circuits():
    result = sweep(np.vstack([make_roll(900), [0, 29, 0]]), "radius", [4, 11])
    assert [trial.stranded_points for trial in result.trials] == [1, 0]
    assert result.recommended == 4


def test_default_values_are_capped_by_row_count():
    assert [trial.value for trial in sweep(make_cube(7)).trials] == [4, 5, 6]
    assert sweep(make_cube(7), "radius").recommended > 0


@pytest.mark.parametrize(
    ("over", "values", "message"),
    [
        ("n_neighbors", [2.5], "n_neighbors must be an integer .* got 2.5"),
        ("n_neighbors", [50], "from 1 to 49"),
        ("radius", [-1], "negative"),
        ("radius", [np.inf], "finite"),
        ("radius", np.arange(51), "at most 50"),
        ("k", None, "got 'k'"),
    ],
)
def test_sweep_reports_invalid_arguments(over, values, message):
    with pytest.raises(IsomapError, match=message):
        sweep(make_cube(50), over, values)
