"""The results for a batch, in the forms that writers need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from converter.model.arrays import Floats, Indices
from converter.tables.batch import Batch, Column
from converter.tables.schema.names import deduplicate_names

# Each field, and the suffix of its columns in a table.
_NEIGHBOR_FIELDS = {
    "neighbor_indices": "index",
    "neighbor_distances": "distance",
    "neighbor_ids": "id",
    "neighbor_labels": "label",
}
_RESULT_FIELDS = "embeddings", "predictions", "probabilities", *_NEIGHBOR_FIELDS, "novelty", "novel"
_JSON_NAMES = tuple(name.removeprefix("neighbor_") for name in _RESULT_FIELDS)
_get_results = attrgetter(*_RESULT_FIELDS)


@dataclass  # Not frozen, which would double the time to construct one.
class Reply:
    """The results that a caller requested for one batch. The others are None.

    Parameters
    ----------
    embeddings : ndarray of shape (n_rows, n_components) or None
    novelty : ndarray of shape (n_rows,) or None
    source : Batch or None
        Supplies the passthrough columns and the pandas index.
    predictions : ndarray of shape (n_rows,) or (n_rows, n_targets), or None
    probabilities : ndarray of shape (n_rows, n_classes) or None
    classes : sequence or None
        The label of each column of `probabilities`.
    novel : boolean ndarray of shape (n_rows,) or None
        Whether the novelty is above 1.
    neighbor_indices, neighbor_distances, neighbor_ids, neighbor_labels : ndarray or None
        The nearest training rows, of shape (n_rows, n_neighbors).
    is_missing : boolean ndarray of shape (n_rows,) or None
        The rows that have no embedding. Their results are arbitrary, and are written as null.
    """

    embeddings: Floats | None
    novelty: Floats | None = None
    source: Batch | None = None
    predictions: NDArray[Any] | None = None
    probabilities: Floats | None = None
    classes: Sequence[object] | None = None
    novel: NDArray[np.bool_] | None = None
    neighbor_indices: Indices | None = None
    neighbor_distances: Floats | None = None
    neighbor_ids: NDArray[np.str_] | None = None
    neighbor_labels: NDArray[np.str_] | None = None
    is_missing: NDArray[np.bool_] | None = None

    def __len__(self) -> int:
        return len(next(iter(self.collect_arrays().values())))

    def collect_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the results that are set, by field name, in output order."""
        results = zip(_RESULT_FIELDS, _get_results(self), strict=True)
        return {name: array for name, array in results if array is not None}

    def list_json_names(self) -> list[str]:
        """Return the JSON key of each of `collect_arrays`."""
        return [_JSON_NAMES[_RESULT_FIELDS.index(name)] for name in self.collect_arrays()]

    def build_json_document(self) -> dict[str, Any]:
        """Return the results as values that orjson serializes with `OPT_SERIALIZE_NUMPY`."""
        document: dict[str, Any] = {
            name: np.ascontiguousarray(array) if array.dtype.kind in "biuf" else array.tolist()
            for name, array in zip(_JSON_NAMES, _get_results(self), strict=True)
            if array is not None
        }
        if self.is_missing is not None and self.is_missing.any():
            for name, values in document.items():
                document[name] = rows = values if isinstance(values, list) else values.tolist()
                for row in np.flatnonzero(self.is_missing):
                    rows[row] = None
        if self.probabilities is not None and self.classes is not None:
            document["classes"] = list(self.classes)
        return document

    def build_result_columns(self) -> dict[str, Column]:
        """Return the results as named vectors. The embedding's have scikit-learn's names."""
        columns: dict[str, Column] = {}
        if self.embeddings is not None:
            columns |= {f"isomap{i}": column for i, column in enumerate(self.embeddings.T)}
        if self.predictions is not None and self.predictions.ndim == 1:
            columns["prediction"] = self.predictions
        elif self.predictions is not None:
            columns |= {f"prediction{i}": column for i, column in enumerate(self.predictions.T)}
        if self.probabilities is not None:
            classes = self.classes or range(self.probabilities.shape[1])
            names = [f"probability_{label}" for label in classes]
            columns |= zip(names, self.probabilities.T, strict=True)
        if self.neighbor_indices is not None:
            arrays = self.collect_arrays()
            columns |= {
                f"neighbor{rank}_{suffix}": arrays[name][:, rank]
                for rank in range(self.neighbor_indices.shape[1])
                for name, suffix in _NEIGHBOR_FIELDS.items()
                if name in arrays
            }
        if self.novelty is not None:
            columns["novelty"] = self.novelty
        if self.novel is not None:
            columns["novel"] = self.novel
        return columns

    def build_columns(self) -> dict[str, Column]:
        """Return the passthrough columns, renamed where they conflict, and then the results."""
        results = self.build_result_columns()
        if self.is_missing is not None and self.is_missing.any():
            results = {
                key: np.ma.array(item, mask=self.is_missing) for key, item in results.items()
            }
        passthrough = self.source.passthrough if self.source else {}
        names = deduplicate_names(list(passthrough), reserved=list(results))
        return dict(zip(names, passthrough.values(), strict=True)) | results


ReplyWriter = Callable[[Reply], None]
