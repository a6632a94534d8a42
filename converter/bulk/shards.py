"""Split an input into shards, which can be read and embedded independently."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from converter.embedder import Embedder
from converter.errors import PointsError
from converter.responses import RequestedOutputs
from converter.tables import PARQUET, Batch, Limits, Reply, Shape, format_of_path, read_batches

_ROWS_PER_SHARD = 2**17  # About a second of work, which makes the scheduler's overhead negligible.


@dataclass(frozen=True)
class Shard:
    """A file, or consecutive row groups of a Parquet file."""

    path: Path
    relative_path: Path = Path()  # within the input directory; empty for a single file
    row_count: int = 0  # 0 if unknown
    row_groups: range | None = None
    first_row: int = 0  # its index in the file


@dataclass(frozen=True)
class BulkTask:
    """The options for reading and embedding each shard, locally or on a worker."""

    outputs: RequestedOutputs
    header: bool | None

    def read_shard(self, embedder: Embedder, shard: Shard) -> Iterator[Batch]:
        """Yield the batches of `shard`, with a column for each directory named like `year=2024`."""
        path, info = shard.path, embedder.info
        if shard.row_groups is None:
            batches = read_batches(path, format_of_path(path), info, header=self.header)
        else:
            from converter.tables.formats import parquet

            shape = Shape.from_model(info)
            batches = parquet.read_batches(path, shape, Limits(), shard.row_groups, shard.first_row)
        directories = (name.partition("=") for name in shard.relative_path.parent.parts)
        partitions = {key: unquote(value) for key, separator, value in directories if separator}
        with _prefix_errors_with_path(shard.relative_path):
            for batch in batches:
                columns = {key: [value] * batch.row_count for key, value in partitions.items()}
                yield replace(batch, passthrough={**columns, **batch.passthrough})

    def embed_batch(self, embedder: Embedder, shard: Shard, batch: Batch) -> Reply:
        """Return the reply for `batch`. A `PointsError` names the file of `shard`."""
        with _prefix_errors_with_path(shard.relative_path):
            return self.outputs.compute_reply(embedder, batch)


def find_shards(input_path: Path, split_files: bool) -> list[Shard]:
    """List the shards of a file or a directory, in output order.

    Parameters
    ----------
    input_path : Path
        A table, or a directory of Parquet files.
    split_files : bool
        Split large files at row groups, to distribute them over a cluster.

    Returns
    -------
    list of Shard

    Raises
    ------
    PointsError
        If a directory has no files, or a file that must be Parquet is not.
    """
    if input_path.is_dir():
        paths = [path.relative_to(input_path) for path in input_path.rglob("*") if path.is_file()]
        paths = [path for path in paths if not any(name[0] in "._" for name in path.parts)]
        if not paths:
            raise PointsError(
                f"the directory {input_path.name!r} has no files; give a directory of Parquet files"
            )
        return [
            shard
            for path in sorted(paths, key=_make_natural_sort_key)
            for shard in _find_parquet_shards(input_path / path, path, split_files)
        ]
    if format_of_path(input_path) is PARQUET:
        return _find_parquet_shards(input_path, Path(), split_files)
    if split_files:
        raise PointsError(
            f"scheduler requires Parquet input; got {input_path.name!r}, so convert it or omit "
            "scheduler"
        )
    return [Shard(input_path)]


@contextmanager
def _prefix_errors_with_path(relative_path: Path) -> Iterator[None]:
    try:
        yield
    except PointsError as error:
        if not relative_path.parts:
            raise
        raise PointsError(f"{str(relative_path)!r}: {error}") from None


def _find_parquet_shards(path: Path, relative_path: Path, split_files: bool) -> list[Shard]:
    from converter.tables.formats.parquet import read_row_group_sizes

    with _prefix_errors_with_path(relative_path):
        sizes = read_row_group_sizes(path)
    shards: list[Shard] = []
    first_group = first_row = row_count = 0
    for group, size in enumerate(sizes):
        if split_files and row_count >= _ROWS_PER_SHARD:
            row_groups = range(first_group, group)
            shards.append(Shard(path, relative_path, row_count, row_groups, first_row))
            first_group, first_row, row_count = group, first_row + row_count, 0
        row_count += size
    row_groups = range(first_group, len(sizes))
    return [*shards, Shard(path, relative_path, row_count, row_groups, first_row)]


def _make_natural_sort_key(path: Path) -> list[str | int]:
    """Return a key that sorts `part.2` before `part.10`."""
    tokens = re.split(r"([0-9]+)", path.as_posix())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]
