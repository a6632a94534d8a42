"""`isomap fit`, `isomap refit`, `isomap sweep` and `isomap diagnose`."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from app.cli.options import SchemaCommand, to_option_name
from app.cli.paths import INPUT_FILE, OUTPUT_FILE, validate_output_path
from app.cli.progress import open_progress_bar

if TYPE_CHECKING:
    from app.tasks.fitting import FittingTasks
    from app.tasks.options import FitOptions, RefitOptions, SweepOptions

_json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
_output_option = click.option(
    "-o",
    "--out",
    "output_path",
    required=True,
    type=OUTPUT_FILE,
    help="The model to write: MODEL.isomap, or MODEL.onnx to convert it at once.",
)
_embedding_option = click.option(
    "--embedding",
    type=OUTPUT_FILE,
    help="Also write each row's id, label and coordinates as a table.",
)


@click.command(cls=SchemaCommand, schema_name="FitOptions")
@click.argument("data", type=INPUT_FILE)
@_output_option
@_embedding_option
@_json_option
def fit(
    data: Path, output_path: Path, embedding: Path | None, as_json: bool, options: "FitOptions"
) -> None:
    """Fit an Isomap on the rows of DATA, and diagnose it."""
    report = _run_fit(
        lambda tasks, path: tasks.fit_model(options, data, path), [data], output_path, embedding
    )
    _print_diagnostics(report, as_json)


@click.command(cls=SchemaCommand, schema_name="RefitOptions")
@click.argument("model", type=INPUT_FILE)
@click.argument("data", type=INPUT_FILE, required=False)
@_output_option
@_embedding_option
@click.option("--align", is_flag=True, help="Rotate, mirror and shift the map onto MODEL's.")
@_json_option
def refit(
    model: Path,
    data: Path | None,
    output_path: Path,
    embedding: Path | None,
    align: bool,
    as_json: bool,
    options: "RefitOptions",
) -> None:
    """Fit MODEL again from its training points, and from the additional rows of DATA.

    An omitted option keeps the model's value.
    """
    report = _run_fit(
        lambda tasks, path: tasks.refit_model(options, model, path, data, align=align),
        [model, data] if data else [model],
        output_path,
        embedding,
    )
    _print_diagnostics(report, as_json)


@click.command()
@click.argument("model", type=INPUT_FILE)
@_json_option
def diagnose(model: Path, as_json: bool) -> None:
    """Show MODEL's variance by dimension, and where Isomap's assumptions fail for it."""
    from converter import diagnostics

    _print_diagnostics(diagnostics.diagnose(model).model_dump(), as_json)


@click.command(cls=SchemaCommand, schema_name="SweepOptions")
@click.argument("data", type=INPUT_FILE, required=False)
@click.option("--model", type=INPUT_FILE, help="Use this model's training points instead of DATA.")
@_json_option
def sweep(data: Path | None, model: Path | None, as_json: bool, options: "SweepOptions") -> None:
    """Try several numbers of neighbours or radii on DATA, and recommend one."""
    with _open_fitting_tasks() as tasks:
        if data and not model:
            report = tasks.run_sweep(options, data)
        elif model and not data:
            report = tasks.sweep_model(options, model)
        else:
            raise click.UsageError("give either DATA or --model")
    if as_json:
        click.echo(json.dumps(report))
        return
    _print_left_out(report)
    option = to_option_name(report["over"])
    header = [
        option,
        "parts",
        "stranded points",
        "short circuits",
        "dimension",
        "residual variance",
    ]
    _print_table(header, [trial.values() for trial in report["trials"]])
    verb = "Keep" if report["improves"] is False else "Use"
    click.echo(f"\n{verb} --{option} {report['recommended']:g}. {report['reason']}")


def _run_fit(
    write_model: Callable[["FittingTasks", Path], dict[str, Any]],
    input_paths: list[Path],
    output_path: Path,
    embedding: Path | None,
) -> dict[str, Any]:
    """Call `write_model` for an archive, write the outputs from it, and return its report."""
    from app.tasks.training import write_embedding
    from converter.tables import format_of_path

    validate_output_path(output_path, *input_paths)
    if embedding:
        if embedding.resolve() == output_path.resolve():
            raise click.UsageError("--embedding and --out name the same file; choose another name")
        validate_output_path(embedding, *input_paths)
        format_of_path(embedding).require_writable()
    with (
        _open_fitting_tasks() as tasks,
        tempfile.TemporaryDirectory(dir=output_path.parent, prefix=".") as temporary_directory,
    ):
        report = write_model(tasks, archive_path := Path(temporary_directory, "model"))
        if output_path.suffix.lower() == ".onnx":
            from converter.export.conversion import convert

            tasks.progress(0.9, "converting")
            convert(archive_path, output_path)
        else:
            archive_path = archive_path.replace(output_path)
        if embedding:
            write_embedding(archive_path, embedding)
    click.echo(f"Wrote {output_path}" + (f" and {embedding}" if embedding else ""), err=True)
    return report


@contextmanager
def _open_fitting_tasks() -> Iterator["FittingTasks"]:
    """Yield tasks that show their progress as a bar, if standard error is a terminal."""
    from app.tasks.fitting import FittingTasks

    with open_progress_bar() as update_progress:
        yield FittingTasks(update_progress)


def _print_diagnostics(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(report))
        return
    _print_left_out(report)
    dimension = report["intrinsic_dimension"]
    curves = report["explained_variance_ratio"], report["residual_variance"]
    rows = zip(range(1, dimension + 3), *curves, strict=False)
    _print_table(["dimension", "explained variance", "residual variance"], list(rows))
    click.echo(f"\nIntrinsic dimension: {dimension}")
    click.echo(report["dimension_note"])
    for warning in report["warnings"]:
        click.echo(f"\nWarning: {warning['message']} {warning['remedy']}")


def _print_left_out(report: dict[str, Any]) -> None:
    if columns := report.get("left_out"):
        click.echo("Left out of the features:")
        for column in columns:
            role_note = "" if column["role"] == "other" else f"; kept as the {column['role']}"
            click.echo(f"  {column['name']!r:.60}: {column['reason']}{role_note}")
        click.echo()


def _print_table(header: list[str], rows: list[Any]) -> None:
    click.echo("  ".join(header))
    for row in rows:
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        click.echo("  ".join(map(str.rjust, cells, map(len, header))))
