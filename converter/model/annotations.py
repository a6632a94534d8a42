"""Ids and labels for the training rows of a model that was fitted elsewhere."""

from dataclasses import dataclass, replace

import numpy as np

from converter.errors import ModelError
from converter.model.fitted import FittedIsomap, Model


@dataclass(frozen=True, eq=False)
class RowAnnotations:
    """One id, label or both for each training row. The field names are part of the stored format.

    A store keeps it as an `.isomap` file after the uploaded files, which therefore stay unchanged.
    """

    ids: np.typing.NDArray[np.str_] | None = None
    id_name: str | None = None
    labels: np.typing.NDArray[np.str_] | None = None
    label_name: str | None = None

    def annotate_model(self, model: Model) -> FittedIsomap:
        """Return `model` with these columns in place of its own.

        Raises
        ------
        ModelError
            If the model stores no training rows, or another number of them.
        """
        if not isinstance(model, FittedIsomap):
            raise ModelError("an mlp model has no training rows to annotate; omit labels")
        for column in self.ids, self.labels:
            if column is not None and column.size != model.n_samples:
                raise ModelError(
                    f"the labels table has {column.size:,} rows, and the Isomap was fitted on "
                    f"{model.n_samples:,}; give one row for each training row, in the same order, "
                    "and set header if the first row is misread"
                )
        if self.ids is not None:
            model = replace(model, ids=self.ids, id_name=self.id_name)
        if self.labels is not None:
            model = replace(model, labels=self.labels, label_name=self.label_name)
        return model
