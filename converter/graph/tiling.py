"""Process a few rows at a time, so that intermediate tensors stay small for any batch size."""

from collections.abc import Sequence
from dataclasses import dataclass

from converter.graph.tracing import (
    INT,
    Body,
    Count,
    Tensor,
    add_constant,
    get_tile_bytes,
    op,
    trace_if,
    trace_scan,
)


@dataclass(frozen=True)
class Tiling:
    """Tiles of rows that need `row_bytes` each. A tile has at least `min_rows` rows."""

    row_bytes: Count
    min_rows: int = 1

    def map_if_large(self, body: Body, matrix: Tensor) -> Sequence[Tensor]:
        """Like `map`, but a `matrix` that fits one tile, or has no rows, skips the loop."""
        is_one_tile = matrix.get_length() * self.row_bytes <= get_tile_bytes()
        return trace_if(is_one_tile, lambda: body(matrix), lambda: self.map(body, matrix))

    def map(self, body: Body, *matrices: Tensor) -> Sequence[Tensor]:
        """Trace `body(*matrices)` tile by tile.

        `matrices` must have at least one row, and each row of a result may depend only on that
        row of each matrix.
        """
        row_count = matrices[0].get_length()
        tile_count = _divide_up(row_count * self.row_bytes, get_tile_bytes())
        tile_count = op.Max(op.Min(tile_count, row_count / self.min_rows), 1)
        tile_size = _divide_up(row_count, tile_count)
        padded_count = op.Squeeze(tile_size * _divide_up(row_count, tile_size))
        # The last row repeats as padding.
        tiles = op.Min(op.Range(add_constant(0, INT), padded_count, 1), row_count - 1)
        results = trace_scan(
            lambda rows: body(*(op.Gather(matrix, rows) for matrix in matrices)),
            tiles.reshape(-1, tile_size),
        )
        return [op.Flatten(result, axis=2).slice_axis(0, row_count) for result in results]


def _divide_up(dividend: Tensor, divisor: Count) -> Tensor:
    return (dividend + divisor - 1) / divisor
