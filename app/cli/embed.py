"""`isomap embed`."""

import signal
from pathlib import Path
from typing import Any

import click

from app.cli.paths import INPUT_FILE, OUTPUT_FILE, validate_output_path
from converter.system.devices import DEVICES, Device


@click.command()
@click.argument("model", type=INPUT_FILE)
@click.argument("points", type=click.Path(exists=True, path_type=Path))
@click.option(
    "-o",
    "--out",
    "output_path",
    required=True,
    type=OUTPUT_FILE,
    help="The file to write. Its suffix gives the format.",
)
@click.option("--novelty", is_flag=True, help="Add a column that is above 1 for novel points.")
@click.option("--predict", is_flag=True, help="Add what the pipeline's last step predicts.")
@click.option(
    "--probabilities", is_flag=True, help="Add the prediction and each class's probability."
)
@click.option(
    "--neighbors",
    "n_neighbors",
    type=click.IntRange(min=0),
    default=0,
    metavar="K",
    help="Add the K training rows that are nearest along the manifold.",
)
@click.option("--partial", is_flag=True, help="Write nulls for a point that has no embedding.")
@click.option(
    "--header/--no-header",
    default=None,
    help="Whether the first row holds the columns' names.  [default: detected from the file]",
)
@click.option("--scheduler", metavar="ADDRESS", help="Spread Parquet over this Dask cluster.")
@click.option("--device", type=click.Choice(DEVICES), default="auto", show_default=True)
def embed(
    model: Path,
    points: Path,
    output_path: Path,
    scheduler: str | None,
    device: Device,
    **options: Any,
) -> None:
    """Embed a table of any length, and predict from it.

    MODEL is a model file, or the output of `isomap convert`, which starts sooner. POINTS is a
    table, such as a CSV, Parquet, Excel, .npy, sparse .npz or JSON file, or a directory of Parquet
    files.
    """
    from tqdm import tqdm

    from converter.bulk import embed_file
    from converter.embedder import Embedder

    validate_output_path(output_path, model, points)
    # Treat SIGTERM as Ctrl-C, so that the partial output is removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Dask already runs one shard per worker thread.
    embedder = Embedder(model, device=device, threads=1 if scheduler else None)
    with tqdm(unit=" rows", unit_scale=True, disable=None, leave=False) as bar:

        def update_progress(done_rows: int, total_rows: int | None) -> None:
            bar.total = total_rows and max(total_rows, done_rows)
            bar.update(done_rows - bar.n)

        row_count = embed_file(
            embedder, points, output_path, scheduler=scheduler, progress=update_progress, **options
        )
    click.echo(
        f"Wrote {row_count:,} {'row' if row_count == 1 else 'rows'} to {output_path}", err=True
    )
