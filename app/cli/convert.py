"""`isomap convert`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from app.cli.paths import INPUT_FILE, OUTPUT_FILE, validate_output_path
from app.cli.progress import open_progress_bar

if TYPE_CHECKING:
    from converter.model.info import Method


@click.command()
@click.argument("files", metavar="MODEL...", type=INPUT_FILE, nargs=-1, required=True)
@click.option("-o", "--out", "output_path", required=True, type=OUTPUT_FILE)
@click.option("--external-data", is_flag=True, help="Keep the arrays in OUT.data, to be mapped.")
@click.option(
    "--compact",
    "method",
    type=click.Choice(["landmarks", "mlp"]),
    help="Write a small approximation in place of the exact model.",
)
@click.option(
    "--tolerance",
    type=float,
    metavar="T",
    help="The error that --compact may make on 99% of points, in standard deviations.",
)
@click.option(
    "--labels",
    "labels_path",
    type=INPUT_FILE,
    help="A table with the id or label of each training row, in order.",
)
@click.option("--id", metavar="COLUMN", help="Its column of ids.  [default: inferred]")
@click.option("--label", metavar="COLUMN", help="Its column of labels.  [default: inferred]")
@click.option(
    "--header/--no-header",
    default=None,
    help="Whether its first row holds the columns' names.  [default: detected from the file]",
)
def convert(
    files: tuple[Path, ...],
    output_path: Path,
    external_data: bool,
    method: "Method | None",
    tolerance: float | None,
    labels_path: Path | None,
    **table_options: Any,
) -> None:
    """Convert a model to ONNX, and verify the result.

    Several files are one pipeline, in that order, as in: scaler.pkl isomap.pkl
    """
    from converter.export import conversion

    validate_output_path(output_path, *files, *filter(None, [labels_path]))
    if (method is None) != (tolerance is None):
        raise click.UsageError(
            "--compact and --tolerance must be given together, as in --tolerance 0.05"
        )
    source: object = files
    if labels_path is not None:
        from converter.reading import read_model
        from converter.tables.annotations import read_annotations

        source = read_annotations(labels_path, **table_options).annotate_model(read_model(files))
    elif any(value is not None for value in table_options.values()):
        raise click.UsageError("--id, --label and --header require --labels")
    if method is not None and tolerance is not None:
        from converter import compact

        with open_progress_bar() as update_progress:
            source = compact(source, method, tolerance, progress=update_progress)
    info = conversion.convert(source, output_path, external_data=external_data)
    click.echo(
        f"{output_path}: {info.n_samples:,} training points, {info.n_features:,} features, "
        f"{info.n_components} components, {info.precision}, error {info.verified_error:.1e}"
    )
    if prediction := info.prediction:
        click.echo(f"Its {prediction.estimator} adds the outputs: {', '.join(prediction.shapes)}.")
    if info.tied_share:
        click.echo(
            f"About {max(info.tied_share, 0.01):.0%} of rows have tied neighbours. For those, the "
            "graph alone can differ from scikit-learn; Embedder, `isomap embed` and the service "
            "do not."
        )
    if approximation := info.approximation:
        click.echo(
            "It is approximate. Its error on unseen points: "
            f"median {approximation.median_error:.2g}, "
            f"99th percentile {approximation.p99_error:.2g}, largest {approximation.max_error:.2g}"
        )
        if approximation.changed_labels is not None:
            click.echo(f"{approximation.changed_labels:.1%} of the labels change.")
