"""Embed a table of any length into a file, locally or on a Dask cluster.

In both cases one writer receives the results in input order.
"""

import os
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from converter.bulk.shards import BulkTask, Shard, find_shards
from converter.embedder import Embedder
from converter.errors import IsomapError, PointsError
from converter.responses import RequestedOutputs
from converter.system.files import write_atomically
from converter.tables import Reply, format_names, format_of_path, open_writer


def embed_file(
    embedder: Embedder,
    points: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    novelty: bool = False,
    predict: bool = False,
    probabilities: bool = False,
    n_neighbors: int = 0,
    partial: bool = False,
    header: bool | None = None,
    scheduler: str | None = None,
    progress: Callable[[int, int | None], object] = lambda completed_rows, total_rows: None,
) -> int:
    """Stream a table through a model, and write the results to a file.

    Parameters
    ----------
    embedder : Embedder
        The model.
    points : path-like
        A table in any supported format, or a directory of Parquet files.
    out : path-like
        The output file, whose suffix selects the format. It is written atomically.
    novelty, predict, probabilities : bool
        Whether to add these columns. `probabilities` implies `predict`.
    n_neighbors : int
        Add the index, distance, id and label of this many nearest training rows.
    partial : bool
        Write nulls for a valid point that has no embedding, instead of raising an error.
    header : bool, optional
        Whether the first row holds column names. By default it is detected.
    scheduler : str, optional
        The address of a Dask scheduler. By default this process does the work.
    progress : callable, optional
        Called with the number of rows written, and the estimated total or None.

    Returns
    -------
    int
        The number of rows written.

    Raises
    ------
    IsomapError
        If the input or an option is invalid, `out` is inside `points`, or the cluster fails.
    """
    input_path, output_path = Path(points).resolve(), Path(out)
    output_format = format_of_path(output_path)
    output_format.require_writable()
    if output_path.resolve().is_relative_to(input_path):
        raise IsomapError(
            f"the output {str(output_path)!r} would replace or join the input; choose another path"
        )
    outputs = RequestedOutputs(
        novelty=novelty,
        predictions=predict or probabilities,
        probabilities=probabilities,
        n_neighbors=n_neighbors,
        partial=partial,
    )
    outputs.check_supported(embedder.info)
    if n_neighbors:
        embedder.require_neighbor_search(n_neighbors)
    task = BulkTask(outputs, header)
    shards = find_shards(input_path, split_files=scheduler is not None)
    if scheduler is None:
        replies = _embed_locally(embedder, shards, task)
    else:
        from converter.bulk.cluster import embed_on_cluster

        replies = embed_on_cluster(embedder, shards, task, scheduler)
    total_rows, completed_rows = sum(shard.row_count for shard in shards), 0
    with (
        closing(replies),
        write_atomically(output_path) as file,
        open_writer(file, output_format) as write_reply,
    ):
        for reply in _validate_column_order(replies, embedder):
            write_reply(reply)
            completed_rows += len(reply)
            progress(
                completed_rows,
                total_rows or (reply.source.estimated_row_count if reply.source else None),
            )
    return completed_rows


def _embed_locally(
    embedder: Embedder, shards: list[Shard], task: BulkTask
) -> Generator[Reply, None, None]:
    """Yield the replies. Reading and embedding each run one batch ahead, in their own thread."""
    batches = _prefetch_items(
        (shard, batch) for shard in shards for batch in task.read_shard(embedder, shard)
    )
    with closing(batches):
        yield from _prefetch_items(
            task.embed_batch(embedder, shard, batch) for shard, batch in batches
        )


def _prefetch_items[T](items: Iterator[T]) -> Generator[T, None, None]:
    """Yield `items`, computing the next one in a background thread."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, items, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, items, None)
            yield item


def _validate_column_order(replies: Iterator[Reply], embedder: Embedder) -> Iterator[Reply]:
    """Yield `replies`. If the model matches columns by position, all files must agree on them."""
    expected_names = None
    for reply in replies:
        names = reply.source.feature_names if reply.source else None
        expected_names = expected_names or names
        if names != expected_names and not embedder.info.feature_names:
            raise PointsError(
                f"one file has columns {format_names(expected_names or ())} and another "
                f"{format_names(names or ())}; give all files the same columns, in the same order"
            )
        yield reply
