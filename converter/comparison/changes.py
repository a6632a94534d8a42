"""Compare a refitted model with its predecessor by embedding the same points in both.

An Isomap's axes are eigenvectors, so a refit may reflect, swap or rotate them. Orthogonal
Procrustes finds the rigid transform that undoes this, and its residual is the real change.
"""

import numpy as np
from scipy.spatial.distance import cdist

from converter.comparison.schema import (
    Alignment,
    AxisChange,
    AxisVerdict,
    Changes,
    ComponentChanges,
    FeatureChanges,
)
from converter.comparison.summary import describe_embedding_changes, describe_interface_changes
from converter.embedder import Embedded, Embedder
from converter.errors import ModelError, PointsError
from converter.export.probes import create_probes
from converter.fitting.procrustes import solve_procrustes
from converter.model.arrays import Floats
from converter.model.fitted import FittedIsomap, Model
from converter.model.info import UNKNOWN_CATEGORY, ModelInfo
from converter.model.metric import get_metric_traits
from converter.tables import mark_encoded

_SAMPLE_SIZE = 500  # Estimates a fraction to about 2%.
_MAX_SAMPLE_VALUES = 2**24  # The sample is dense, so it has fewer rows if they are very wide.
_NEIGHBOR_COUNT = 10
_AXIS_TOLERANCE = 0.3  # RMS difference in standard deviations: a correlation of about 0.95.
_REGRESSION_TOLERANCE = 0.1  # in standard deviations of the predictions


def sample_training_points(model: Model) -> Floats:
    """Return distinct training points of `model` in its input space, with text as category codes.

    An `mlp` model has no training points, and gives its verification probes instead.
    """
    if not isinstance(model, FittedIsomap):
        return create_probes(model).points
    max_rows = _MAX_SAMPLE_VALUES // max(model.inputs.n_features, model.inputs.width)
    count = min(model.n_samples, _SAMPLE_SIZE, max(max_rows, _NEIGHBOR_COUNT + model.n_components))
    rows = np.random.default_rng(0).choice(model.n_samples, count, replace=False)
    points = model.inputs.inverse_transform(model.get_training_points(np.sort(rows)))
    return np.array(list({point.tobytes(): point for point in points}.values()), np.float64)


def compare_models(old: Embedder, new: Embedder, points: Floats, old_version: int) -> Changes:
    """Report how the interface, embedding and predictions of `new` differ from those of `old`.

    Parameters
    ----------
    old, new : Embedder
        The two versions.
    points : ndarray of shape (N, F)
        The result of `sample_training_points` for the new model.
    old_version : int
        The version number of `old`.

    Returns
    -------
    Changes
        If the embeddings cannot be compared, `n_points` is 0 and `summary` gives the reason.
    """
    changes = Changes(compared_with=old_version, features=_compare_features(old.info, new.info))
    if (old_count := old.info.n_components) != new.info.n_components:
        changes.components = ComponentChanges(before=old_count, after=new.info.n_components)
    sentences = describe_interface_changes(changes, old.info, new.info)
    try:
        _record_measurements(changes, *_embed_in_both(old, new, points), new.info)
        sentences += describe_embedding_changes(changes)
        if old.info.prediction and new.info.side_features:
            sentences.append(
                "The predictions cannot be compared, as the model holds no training values of the "
                "features beside its Isomap."
            )
    except ModelError as error:
        sentences.append(f"The maps cannot be compared, as {error}.")
    changes.summary = " ".join(sentences)
    return changes


def find_alignment(old: Embedder, new: Embedder, points: Floats, old_version: int) -> Alignment:
    """Find the rigid transform that maps the embedding of `new` closest to that of `old`.

    Parameters
    ----------
    old, new, points, old_version
        As for `compare_models`.

    Returns
    -------
    Alignment

    Raises
    ------
    ModelError
        If the versions differ in `n_components`, or too few points can be embedded by both.
    """
    try:
        if (old_count := old.info.n_components) != new.info.n_components:
            raise ModelError(f"it has {new.info.n_components} components, not {old_count}")
        before, after = _embed_in_both(old, new, points)
    except ModelError as error:
        raise ModelError(
            f"the model cannot be aligned with version {old_version}, as {error}; omit 'align'"
        ) from None
    rotation, shift = solve_procrustes(after.embeddings, before.embeddings)
    return Alignment(onto=old_version, rotation=rotation.tolist(), shift=shift.tolist())


def _embed_in_both(old: Embedder, new: Embedder, points: Floats) -> tuple[Embedded, Embedded]:
    """Return the old and the new results for the points that both models can embed."""
    old_points = _convert_to_old_inputs(old.info, new.info, points)
    rows = np.flatnonzero(
        [
            _is_valid_input(old, old_point) and _is_valid_input(new, new_point)
            for old_point, new_point in zip(old_points, points, strict=True)
        ]
    )
    predict = _have_comparable_predictions(old.info, new.info)
    while len(rows) > new.info.n_components:
        before = old.embed_validated(old_points[rows], predict=predict)
        after = new.embed_validated(points[rows], predict=predict)
        is_finite = np.isfinite(np.hstack([before.embeddings, after.embeddings])).all(axis=1)
        if is_finite.all():
            return before, after
        rows = rows[is_finite]
    raise ModelError("too few of its training points can be embedded by both versions")


def _convert_to_old_inputs(old: ModelInfo, new: ModelInfo, points: Floats) -> Floats:
    """Return the new model's `points` in the old model's column order and category codes."""
    if any(get_metric_traits(info.metric).precomputed for info in (old, new)):
        raise ModelError("precomputed distances refer to one set of training points")
    if old.feature_names and new.feature_names:
        column_by_name = {name: column for column, name in enumerate(new.feature_names)}
        if not column_by_name.keys() >= set(old.feature_names):
            raise ModelError("the active version needs features that the new one lacks")
        columns = [column_by_name[name] for name in old.feature_names]
    elif old.n_features == new.n_features:
        columns = list(range(new.n_features))
    else:
        raise ModelError("the versions take different features")
    new_categories = {feature.position: feature.categories for feature in new.text_features}
    old_text_columns = {columns[feature.position] for feature in old.text_features}
    if old_text_columns != new_categories.keys() & set(columns):
        raise ModelError("a feature is text in one version and a number in the other")
    points = points[:, columns]
    for feature in old.text_features:
        old_codes = {category: code for code, category in enumerate(feature.categories)}
        categories = new_categories[columns[feature.position]]
        code_table = np.array([old_codes.get(name, UNKNOWN_CATEGORY) for name in categories])
        is_known = (codes := points[:, feature.position]) >= 0
        codes[is_known] = code_table[codes[is_known].astype(int)]
    return points


def _is_valid_input(embedder: Embedder, point: Floats) -> bool:
    try:
        embedder.validate_points(
            mark_encoded(np.asarray([point], np.float64), embedder.info.text_features)
        )
    except PointsError:
        return False
    return True


def _have_comparable_predictions(old: ModelInfo, new: ModelInfo) -> bool:
    if not (old.prediction and new.prediction) or new.side_features:
        return False
    before, after = old.prediction, new.prediction
    return (before.task, before.n_targets) == (after.task, after.n_targets)


def _record_measurements(
    changes: Changes, before: Embedded, after: Embedded, info: ModelInfo
) -> None:
    """Set the fields of `changes` that compare two results for the same points."""
    axis_count = min(before.embeddings.shape[1], after.embeddings.shape[1])
    old, new = before.embeddings[:, :axis_count], after.embeddings[:, :axis_count]
    rotation, shift = solve_procrustes(new, old)
    old_norm = float(np.linalg.norm(old - old.mean(axis=0))) or 1
    changes.n_points = len(old)
    changes.axes = [
        _compare_axis(before.embeddings, new[:, axis], axis) for axis in range(axis_count)
    ]
    changes.difference = float(np.linalg.norm(new - old)) / old_norm
    changes.aligned_difference = float(np.linalg.norm(new @ rotation + shift - old)) / old_norm
    changes.neighbours_kept = _compute_neighbor_overlap(before.embeddings, after.embeddings)
    if info.prediction and before.predictions is not None and after.predictions is not None:
        if info.prediction.task == "regression":
            tolerance = _REGRESSION_TOLERANCE * before.predictions.std(axis=0)
            is_changed = abs(after.predictions - before.predictions) > tolerance
        else:  # As objects, because one version's labels may be text and the other's numbers.
            is_changed = before.predictions.astype(object) != after.predictions.astype(object)
        changes.predictions_changed = float(is_changed.reshape(len(old), -1).any(axis=1).mean())


def _compare_axis(old: Floats, new: Floats, axis: int) -> AxisChange:
    """Compare column number `axis` of the new embedding, `new` (N,), with all of `old` (N, C)."""
    std = np.where(old.std(axis=0) > 0, old.std(axis=0), 1)
    difference = float(np.sqrt(np.mean((new - old[:, axis]) ** 2)) / std[axis])
    # For each sign and old axis, the difference that remains after the best shift.
    residuals = np.array([(new[:, None] - sign * old).std(axis=0) / std for sign in (1, -1)])
    is_reflected, closest_axis = map(int, np.unravel_index(residuals.argmin(), residuals.shape))
    verdict: AxisVerdict = "changed"
    if difference <= _AXIS_TOLERANCE:
        verdict, closest_axis = "kept", axis
    elif residuals.min() <= _AXIS_TOLERANCE and (is_reflected or closest_axis != axis):
        verdict = "flipped" if closest_axis == axis else "swapped"
    covariance = np.mean((new - new.mean()) * (old[:, axis] - old[:, axis].mean()))
    return AxisChange(
        axis=axis,
        verdict=verdict,
        matches=None if verdict == "changed" else closest_axis,
        correlation=float(covariance / (std[axis] * (new.std() or 1))),
        difference=difference,
    )


def _compute_neighbor_overlap(old: Floats, new: Floats) -> float:
    """Return the fraction of nearest neighbors in `old` that remain so in `new`, ties included."""
    k = min(_NEIGHBOR_COUNT, len(old) - 1)
    old_distances, new_distances = cdist(old, old), cdist(new, new)
    for distances in old_distances, new_distances:
        np.fill_diagonal(distances, np.inf)
    old_neighbors = old_distances.argpartition(k - 1)[:, :k]
    kth_distances = np.partition(new_distances, k - 1)[:, k - 1 : k]
    return float(np.mean(np.take_along_axis(new_distances, old_neighbors, 1) <= kth_distances))


def _compare_features(old: ModelInfo, new: ModelInfo) -> FeatureChanges | None:
    """Return the changes to the input features, or None if there are none."""
    changes = FeatureChanges(count_before=old.n_features, count_after=new.n_features)
    if old.feature_names:  # Callers may rely on these names.
        before, after = dict.fromkeys(old.feature_names), dict.fromkeys(new.feature_names or ())
        changes.added = [name for name in after if name not in before]
        changes.removed = [name for name in before if name not in after]
        common_names = [name for name in before if name in after]
        changes.reordered = common_names != [name for name in after if name in before]
    is_changed = changes.added or changes.removed or changes.reordered
    return changes if is_changed or old.n_features != new.n_features else None
