"""The training data that a model stores, and the changes that a refit can make to it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse import csr_array

from converter.errors import ModelError
from converter.fitting.preprocessing import fit_imputer, fit_scaler, require_nonempty_columns
from converter.model.arrays import Floats
from converter.model.fit_options import Imputation, Scaling
from converter.model.fitted import Inputs
from converter.model.steps import Impute, Sparse, Standardize
from converter.tables import format_names


def stack_rows(blocks: list[Any]) -> Floats | csr_array:
    """Concatenate blocks of rows, which are either all sparse or all dense."""
    if isinstance(blocks[0], csr_array):
        return csr_array(sparse.vstack(blocks, format="csr"))
    return np.vstack(blocks)


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """Training rows, and the steps that produced them. Each method returns a changed copy.

    Parameters
    ----------
    inputs : Inputs
        The model's features and its steps before the Isomap.
    points : ndarray or csr_array of shape (M, inputs.width)
        The output of those steps.
    scale, impute
        As in `ModelFitOptions`. Unless `scale` is "none", the last step is the scaler.
    ids, labels : ndarray of str of shape (M,), or None
    id_name, label_name : str or None
    """

    inputs: Inputs
    points: Floats | csr_array
    scale: Scaling
    impute: Imputation
    ids: NDArray[np.str_] | None
    id_name: str | None
    labels: NDArray[np.str_] | None
    label_name: str | None

    @property
    def row_count(self) -> int:
        return int(self.points.shape[0])

    @property
    def feature_names(self) -> Sequence[str]:
        """The features' names, or their zero-based indices if they have none."""
        return self.inputs.feature_names or list(map(str, range(self.inputs.n_features)))

    def drop_rows(self, rows: Sequence[int]) -> Self:
        """Remove the rows with these zero-based indices, or raise `ModelError` for a bad index."""
        for row in rows:
            if not 0 <= row < self.row_count:
                raise ModelError(f"drop_rows must be from 0 to {self.row_count - 1}; got {row}")
        kept = np.delete(np.arange(self.row_count), list(rows))
        return replace(
            self,
            points=self.points[kept],
            ids=None if self.ids is None else self.ids[kept],
            labels=None if self.labels is None else self.labels[kept],
        )

    def append_rows(self, other: Self) -> Self:
        """Add the rows of `other`, which has the same steps. A missing id or label becomes ""."""
        points = stack_rows([self.points, other.points])

        def concatenate_texts(first: Any, second: Any) -> NDArray[np.str_] | None:
            if first is None and second is None:
                return None
            parts = (first, self.row_count), (second, other.row_count)
            return np.concatenate(
                [np.full(count, "") if texts is None else texts for texts, count in parts]
            )

        return replace(
            self,
            points=points,
            ids=concatenate_texts(self.ids, other.ids),
            id_name=self.id_name or other.id_name,
            labels=concatenate_texts(self.labels, other.labels),
            label_name=self.label_name or other.label_name,
        )

    def select_features(self, indices: Sequence[int]) -> Self:
        """Keep the features at `indices`, in that order.

        Raises
        ------
        ModelError
            If `indices` is empty, or a step combines or encodes features.
        """
        if (indices := list(indices)) == list(range(self.inputs.n_features)):
            return self
        if not indices:
            raise ModelError("columns and exclude leave no feature; keep at least one")
        self._require_table_steps("columns and exclude")
        steps = tuple(
            replace(step, fill=step.fill[indices])
            if isinstance(step, Impute)
            else Standardize(step.centre[indices], step.scale[indices])
            if isinstance(step, Standardize)
            else step
            for step in self.inputs.steps
        )
        names = self.inputs.feature_names and tuple(self.feature_names[i] for i in indices)
        inputs = Inputs(len(indices), names, steps)
        return replace(self, inputs=inputs, points=self.points[:, indices])

    def find_features(self, option: str, names: Sequence[str]) -> list[int]:
        """Return the index of each of `names`, or raise a `ModelError` that mentions `option`."""
        indices = {name: index for index, name in enumerate(self.feature_names)}
        if unknown := [name for name in names if name not in indices]:
            raise ModelError(
                f"{option} has {format_names(unknown)}, but the model stores only "
                f"{format_names(list(indices))}; to add a feature, fit the table again"
            )
        return [indices[name] for name in dict.fromkeys(names)]

    def add_imputation(self, impute: Imputation) -> Self:
        """Insert an imputer before the other steps, or raise `ModelError` if that is impossible."""
        if impute == self.impute:
            return self
        self._require_table_steps("impute")
        if any(isinstance(step, Impute) for step in self.inputs.steps):
            raise ModelError(
                f"impute cannot change to {impute!r}, as the missing values of the stored rows "
                "are filled already; omit it, or fit the table again"
            )
        if isinstance(self.points, csr_array):
            raise ModelError(f"impute={impute!r} requires dense training points; omit it")
        raw_points = self.inputs.inverse_transform(self.points.astype(np.float64))
        require_nonempty_columns(raw_points, self.inputs.feature_names)
        step = fit_imputer(raw_points, impute)
        fill_values = self.inputs.transform(step.fill[None])
        return replace(
            self,
            inputs=replace(self.inputs, steps=(step, *self.inputs.steps)),
            points=np.where(np.isnan(self.points), fill_values, self.points),
            impute=impute,
        )

    def replace_scaling(self, scale: Scaling) -> Self:
        """Undo the current scaling, and fit `scale` on the current rows."""
        if scale == self.scale == "none":
            return self
        steps, points = list(self.inputs.steps), self.points.astype(np.float64)
        is_sparse = isinstance(points, csr_array)
        values: Any = points.data if isinstance(points, csr_array) else points
        columns: Any = points.indices if isinstance(points, csr_array) else slice(None)
        if self.scale != "none":
            previous = steps.pop()
            assert isinstance(previous, Standardize)
            values *= previous.scale[columns]
            values += previous.centre[columns]
        if scale != "none":
            if isinstance(points, np.ndarray):
                require_nonempty_columns(points, None if steps else self.inputs.feature_names)
            if is_sparse and not steps:
                steps.append(Sparse())
            steps.append(scaler := fit_scaler(points, scale))
            values -= scaler.centre[columns]
            values /= scaler.scale[columns]
        inputs = replace(self.inputs, steps=tuple(steps))
        return replace(self, inputs=inputs, points=points, scale=scale)

    def _require_table_steps(self, option: str) -> None:
        """Raise `ModelError` unless each step maps each feature to one column, as a table's do."""
        for step in self.inputs.steps:
            is_imputer = isinstance(step, Impute) and not step.flagged.size
            if not (is_imputer or isinstance(step, Standardize | Sparse)):
                raise ModelError(
                    f"{option} cannot change a pipeline's own steps; change the pipeline in "
                    "Python, fit it again, and upload that"
                )
