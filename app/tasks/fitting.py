"""Tasks that preview, fit and sweep a table, and refit, sweep and diagnose a model."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from app.tasks.conversion import read_source
from app.tasks.options import (
    DEFAULT_N_NEIGHBORS,
    DataOptions,
    FitOptions,
    RefitOptions,
    SweepOptions,
)
from converter.system.containers import MAX_UNPACKED_BYTES
from converter.system.execution import ProgressCallback
from converter.tables import ColumnRole, Dataset, Limits

if TYPE_CHECKING:
    from converter.fitting import FastIsomap
    from converter.model.fitted import Model

_FIT_PROGRESS_FRACTION = 0.8  # The rest of the progress bar is for diagnostics and conversion.


@dataclass(frozen=True)
class FittingTasks:
    """The tasks on a table file or a model file, with their shared configuration.

    Parameters
    ----------
    progress
        Receives the completed fraction and the name of the current stage.
    limits
        The limits on the table's size.
    max_memory
        The bytes that a fit may use; by default, what is available.
    max_model_bytes
        The limit on a model file's decompressed size.
    is_stored
        Whether model files come from a store, as for `read_source`.
    """

    progress: ProgressCallback
    limits: Limits = Limits()  # noqa: RUF009
    max_memory: float | None = None
    max_model_bytes: int = MAX_UNPACKED_BYTES
    is_stored: bool = False

    def preview_table(self, options: DataOptions, source: Path) -> dict[str, Any]:
        """Return the column roles, first rows and problems of `source`, read with `options`."""
        from converter.model.metric import get_metric_traits
        from converter.tables import ColumnChoice
        from converter.tables.training import TrainingTable

        choice = ColumnChoice(options.columns, options.exclude, options.label, options.id)
        allows_missing = (
            options.impute != "none" or get_metric_traits(options.metric).allows_missing
        )
        table = TrainingTable(source, None, choice, options.header, allows_missing, self.limits)
        return table.build_preview()

    def validate_fit(self, options: FitOptions, source: Path) -> None:
        """Raise `IsomapError` if the options, the table or the memory limit rule out the fit."""
        points = self._read_dataset(options, source).points
        self._build_estimator(options).create_plan(
            points
        ).estimate_memory().check_available_memory()

    def fit_model(self, options: FitOptions, source: Path, output_path: Path) -> dict[str, Any]:
        """Fit the table `source`, and write the model to `output_path` as an archive.

        Returns
        -------
        dict
            The model's diagnostics, and under "left_out" the columns that are not features.
        """
        from converter import archive
        from converter.fitting.from_table import fit_table

        self.progress(0, "reading")
        model, left_out = fit_table(
            source,
            self._build_estimator(options),
            progress=self._report_fit_progress,
            **self._get_table_arguments(options),
        )
        archive.save(model, output_path)
        del model  # Free the geodesics: the diagnostics memory-map the file's copy.
        return _add_left_out(self._diagnose_file(output_path), left_out)

    def validate_refit(
        self, options: RefitOptions, source: Path, new_rows: Path | None = None
    ) -> None:
        """Raise `IsomapError` if the model, the options, the rows or the memory rule it out."""
        from converter.fitting.refitting import plan_refit, read_refittable_model

        model = read_refittable_model(self._read_model(source))
        plan = plan_refit(model, new_rows, **self._get_refit_arguments(options))
        plan.create_fit_plan().estimate_memory().check_available_memory()

    def refit_model(
        self,
        options: RefitOptions,
        source: Path,
        output_path: Path,
        new_rows: Path | None = None,
        *,
        align: bool = False,
    ) -> dict[str, Any]:
        """Refit the model file `source`, with the table `new_rows` added, as `fit_model` fits.

        With `align`, the embedding is moved rigidly onto that of `source`.
        """
        from converter import archive
        from converter.fitting.refitting import refit_model

        self.progress(0, "reading")
        model = refit_model(
            self._read_model(source),
            new_rows,
            align=align,
            progress=self._report_fit_progress,
            **self._get_refit_arguments(options),
        )
        archive.save(model, output_path)
        del model
        return _add_left_out(self._diagnose_file(output_path), ())

    def run_sweep(
        self, options: SweepOptions, source: Path, _output_path: object = None
    ) -> dict[str, Any]:
        """Evaluate several values of `n_neighbors` or `radius` on the table `source`.

        Returns
        -------
        dict
            The fields of a `Sweep`, and "left_out".
        """
        from converter.diagnostics import sweep

        dataset = self._read_dataset(options, source)
        result = sweep(
            dataset.points,
            options.over,
            options.values,
            progress=self.progress,
            metric=options.metric,
            max_memory=self.max_memory,
        )
        return _add_left_out(result.model_dump(), dataset.left_out)

    def sweep_model(
        self, options: SweepOptions, source: Path, _output_path: object = None
    ) -> dict[str, Any]:
        """Like `run_sweep`, on the training points of the model file `source`."""
        from converter.diagnostics import sweep_model

        self.progress(0, "reading")
        given = options.model_dump(include=options.model_fields_set & {*SweepOptions.model_fields})
        result = sweep_model(
            self._read_model(source), progress=self.progress, max_memory=self.max_memory, **given
        )
        return _add_left_out(result.model_dump(), ())

    def _report_fit_progress(self, fraction: float, stage: str) -> None:
        self.progress(_FIT_PROGRESS_FRACTION * fraction, stage)

    def _diagnose_file(self, model_path: Path) -> dict[str, Any]:
        from converter.diagnostics import diagnose

        self.progress(_FIT_PROGRESS_FRACTION, "diagnostics")
        return diagnose(model_path).model_dump()

    def _read_model(self, source: Path) -> "Model":
        return read_source(
            source, None, max_unpacked_bytes=self.max_model_bytes, is_stored=self.is_stored
        )

    def _get_refit_arguments(self, options: RefitOptions) -> dict[str, Any]:
        return options.to_changes() | {"limits": self.limits, "max_memory": self.max_memory}

    def _read_dataset(self, options: DataOptions, source: Path) -> Dataset:
        from converter.fitting import FastIsomap
        from converter.fitting.from_table import read_preprocessed_table

        self.progress(0, "reading")
        estimator = FastIsomap(metric=options.metric)
        return read_preprocessed_table(source, estimator, **self._get_table_arguments(options))[0]

    def _get_table_arguments(self, options: DataOptions) -> dict[str, Any]:
        names = DataOptions.model_fields.keys() - {"metric"}
        return {**options.model_dump(include=names), "limits": self.limits}

    def _build_estimator(self, options: FitOptions) -> "FastIsomap":
        from converter.fitting import FastIsomap

        parameters = options.model_dump(include=set(FastIsomap().get_params()))
        if options.radius is None:
            parameters["n_neighbors"] = options.n_neighbors or DEFAULT_N_NEIGHBORS
        return FastIsomap(**parameters, max_memory=self.max_memory)


def _add_left_out(report: dict[str, Any], left_out: Sequence[ColumnRole]) -> dict[str, Any]:
    return report | {"left_out": list(map(asdict, left_out))}


def write_diagnostics(model: object, output_path: Path) -> None:
    """Write the diagnostics of `model`, a fitted model or its file, to `output_path` as JSON."""
    from converter.diagnostics import diagnose

    output_path.write_text(diagnose(model).model_dump_json())
