from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import pdist, squareform
from sklearn.datasets import make_blobs, make_s_curve
from sklearn.manifold import Isomap
from sklearn.metrics import pairwise_distances
from sklearn.neighbors import KNeighborsTransformer
from sklearn.pipeline import make_pipeline

from converter import FastIsomap
from converter.diagnostics import diagnose
from tests.converter.diagnostics.support import diagnose_points, get_warning_codes
from tests.manifolds import make_cube, make_helix, make_roll, make_sphere

BLOBS = make_blobs([150, 60], centers=[[0, 0], [30, 0]], random_state=0)[0]
# Seed, points and noise.
SAMPLES = [(1, 1_000, 0.0), (2, 1_500, 0.3), (3, 5_000, 0.1)]


@pytest.mark.parametrize(("seed", "count", "noise"), SAMPLES)
class TestWarnings:
    @pytest.mark.parametrize("k", [6, 10])
    def test_clean_roll_has_no_warnings(self, seed, count, noise, k):
        report = diagnose_points(make_roll(count, seed, noise), k)
        assert (report.warnings, report.intrinsic_dimension) == ([], 2)

    def test_other_flat_shapes_have_no_warnings(self, seed, count, noise):
        curve = make_s_curve(count, noise=noise / 6, random_state=seed)[0]
        gaussian = np.random.default_rng(seed).normal(size=(count, 2))
        for points in (curve, gaussian, make_cube(count, 3, seed), make_helix(count, seed)):
            assert diagnose_points(points, 20, n_components=3).warnings == []

    def test_roll_with_hole_reports_holes(self, seed, count, noise):
        assert get_warning_codes(diagnose_points(make_roll(count, seed, noise, hole=True), 8)) == {
            "holes"
        }

    @pytest.mark.parametrize(("dimension", "k"), [(2, 8), (1, 20)], ids=["sphere", "ring"])
    def test_closed_shape_reports_not_flat(self, seed, count, noise, dimension, k):
        points = make_sphere(count, dimension, seed)
        points += np.random.default_rng(0).normal(0, noise / 20, points.shape)
        assert get_warning_codes(diagnose_points(points, k)) - {"more_components"} == {
            "not_flat",
            "holes",
        }

    def test_large_n_neighbors_reports_short_circuits(self, seed, count, noise):
        points = make_roll(count, seed, noise)
        report = diagnose_points(points, count // 50)
        assert (report.warnings[0].code, report.dimension_inflated) == ("short_circuits", True)
        endpoints = report.warnings[0].rows[:2]
        assert (
            f"rows {endpoints[0]} and {endpoints[1]} (counting from 0)"
            in report.warnings[0].message
        )
        assert (
            np.ptp(np.hypot(points[endpoints, 0], points[endpoints, 2])) > 4
        )  # on different turns


def test_outlier_between_folds_reports_short_circuits():
    assert "short_circuits" in get_warning_codes(
        diagnose_points(np.vstack([make_roll(1_500), [3 * np.pi, 10, 0]]))
    )


def test_large_radius_reports_short_circuits():
    assert get_warning_codes(diagnose_points(make_roll(800), None, radius=4.5)) == set()
    assert "short_circuits" in get_warning_codes(diagnose_points(make_roll(800), None, radius=6.5))


def test_disconnected_warning_lists_the_smaller_cluster():
    warning = diagnose_points(BLOBS, 8).warnings[0]
    assert (warning.code, len(warning.rows)) == ("disconnected", 60)
    assert warning.options == {"drop_rows": warning.rows}
    assert (BLOBS[warning.rows, 0] > 15).all()


def test_zero_geodesics_of_old_sklearn_are_reported():
    isomap = Isomap(n_neighbors=8).fit(BLOBS)
    is_far_cluster = BLOBS[:, 0] > 15
    isomap.dist_matrix_[is_far_cluster[:, None] != is_far_cluster] = 0
    [warning] = diagnose(isomap).warnings
    assert "150 and 60 points, and scikit-learn before 1.0 left the geodesics" in warning.message
    assert warning.remedy.startswith("Fit again")


def test_duplicate_rows_have_no_warnings():
    assert diagnose_points(np.repeat(make_cube(200), 3, axis=0), 30).warnings == []


@pytest.mark.parametrize("points", [make_roll(40), make_cube(200, 6), make_cube(6)])
def test_small_sample_reports_too_few_points(points):
    assert "too_few_points" in get_warning_codes(diagnose(Isomap().fit(points)))


@pytest.mark.parametrize(
    ("estimator", "data"),
    [
        (Isomap(n_neighbors=8), BLOBS),
        (Isomap(n_neighbors=8), BLOBS.astype(np.float32)),
        (Isomap(n_neighbors=8), sparse.csr_array(BLOBS)),
        (Isomap(n_neighbors=None, radius=4), BLOBS),
        (Isomap(n_neighbors=8, p=3, metric_params={"w": [1, 2]}), BLOBS),
        (Isomap(n_neighbors=8, metric="seuclidean", metric_params={"V": np.ones(2)}), BLOBS),
        (Isomap(n_neighbors=8, metric="precomputed"), pairwise_distances(BLOBS)),
        (FastIsomap(metric="precomputed", n_landmarks=30), pairwise_distances(BLOBS)),
        (FastIsomap(conformal=True), BLOBS),
    ],
)
def test_component_sizes_are_reported_for_every_model_type(estimator, data):
    report = diagnose(estimator.fit(data))
    assert report.part_sizes == [150, 60]
    assert "2 connected components, of 150 and 60 points" in report.warnings[0].message


@pytest.mark.parametrize("graph", [None, KNeighborsTransformer(n_neighbors=25)])
def test_precomputed_distances_report_short_circuits(graph):
    isomap, points = Isomap(n_neighbors=20, metric="precomputed"), make_roll(600)
    model = make_pipeline(graph, isomap).fit(points if graph else pairwise_distances(points))
    assert "short_circuits" in get_warning_codes(diagnose(model))


def test_spectrum_statistics_match_their_definitions():
    isomap = Isomap(n_neighbors=8, n_components=4).fit(make_roll(300))
    report = diagnose(isomap)
    geodesics = squareform(isomap.dist_matrix_, checks=False)
    residuals = [
        1 - np.corrcoef(geodesics, pdist(isomap.embedding_[:, :d]))[0, 1] ** 2 for d in (1, 2, 3, 4)
    ]
    centering = np.eye(300) - 1 / 300
    eigenvalues = np.linalg.eigvalsh(-0.5 * centering @ isomap.dist_matrix_**2 @ centering)
    ratios = isomap.kernel_pca_.eigenvalues_ / eigenvalues[eigenvalues > 0].sum()
    assert report.residual_variance[:4] == pytest.approx(residuals)
    assert report.explained_variance_ratio[:4] == pytest.approx(ratios)
    assert report.negative_eigenvalue_ratio == pytest.approx(-eigenvalues[0] / eigenvalues[-1])


def test_large_model_is_diagnosed_on_a_sample():
    isomap = FastIsomap(n_neighbors=10).fit(make_roll(2_500))
    report = diagnose(isomap)
    assert (report.sampled_points, report.intrinsic_dimension, report.warnings) == (1_200, 2, [])
    first, second = report.explained_variance_ratio[:2] / isomap.eigenvalues_
    assert first == pytest.approx(second, rel=0.1)


def test_unavailable_graph_is_reported_as_unknown():
    isomap = FastIsomap(metric="precomputed", n_landmarks=30).fit(pairwise_distances(BLOBS))
    report = diagnose(replace(isomap.model_, part_sizes=None))
    assert (report.part_sizes, report.short_circuits) == (None, None)


@pytest.mark.parametrize("points", [np.ones((80, 2)), np.eye(2), np.arange(100.0)[:, None]])
def test_degenerate_data_gives_finite_statistics(points):
    report = diagnose(FastIsomap(n_neighbors=1, n_components=1).fit(points))
    assert report.intrinsic_dimension == 1
    assert np.isfinite(report.residual_variance + report.explained_variance_ratio).all()
