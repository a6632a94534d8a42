"""Estimate the memory of a fit, so that one that cannot finish is refused before it starts."""

from dataclasses import dataclass, replace

from converter.errors import IsomapError
from converter.fitting.mds import SolverSettings
from converter.fitting.shortest_paths import SOURCES_PER_GROUP
from converter.system.execution import ExecutionContext
from converter.system.memory import get_available_memory

_FIXED_BYTES = 150e6  # Numba, and the working blocks of each stage
_BYTES_PER_EDGE = 100  # The edge list, the symmetric matrix, and its permuted copy
# The range of n_landmarks that an error suggests. More take longer and change little.
_MIN_SUGGESTED_LANDMARKS, _MAX_SUGGESTED_LANDMARKS = 20, 1_000


class InsufficientMemoryError(IsomapError):
    """A fit or a sweep would exceed the available memory."""


@dataclass(frozen=True)
class MemoryEstimate:
    """The sizes that determine the peak memory of a fit, excluding its input data."""

    n_points: int
    n_landmarks: int | None
    edge_count: int
    n_components: int
    itemsize: int  # of the geodesic matrix
    solver: SolverSettings
    context: ExecutionContext

    @property
    def total_bytes(self) -> float:
        """The estimated peak."""
        column_count = self.n_landmarks or self.n_points
        uses_dense_solver = self.solver.uses_dense_solver(column_count, self.n_components)
        geodesic_bytes = self.n_points * column_count * self.itemsize
        landmark_bytes = (self.n_landmarks or 0) ** 2 * self.itemsize
        gram_bytes = 8 * column_count**2 * uses_dense_solver
        scratch_bytes = 40 if self.n_landmarks else 8 * SOURCES_PER_GROUP  # per point and thread
        bytes_per_point = 48 * self.n_components + self.context.threads * scratch_bytes
        graph_bytes = self.n_points * bytes_per_point + self.edge_count * _BYTES_PER_EDGE
        return _FIXED_BYTES + geodesic_bytes + landmark_bytes + gram_bytes + graph_bytes

    def check_available_memory(self) -> None:
        """Check that the fit can be allocated.

        Raises
        ------
        InsufficientMemoryError
            If it cannot. The message suggests an `n_landmarks` that can, if there is one.
        """
        available_bytes = get_available_memory(self.context.max_memory)
        if self.total_bytes > available_bytes:
            raise InsufficientMemoryError(
                f"fitting {self.n_points:,} points needs about "
                f"{_format_gigabytes(self.total_bytes)} of memory, and "
                f"{_format_gigabytes(available_bytes)} is available; "
                f"{self._suggest_remedy(available_bytes)}"
            )

    def _suggest_remedy(self, available_bytes: float) -> str:
        n_landmarks = min(self.n_points // 2, _MAX_SUGGESTED_LANDMARKS)
        while n_landmarks >= max(_MIN_SUGGESTED_LANDMARKS, self.n_components + 1):
            total_bytes = replace(self, n_landmarks=n_landmarks).total_bytes
            if total_bytes <= 0.8 * available_bytes:
                return f"n_landmarks={n_landmarks} would fit, in {_format_gigabytes(total_bytes)}"
            n_landmarks = int(float(f"{n_landmarks * 0.7:.1g}"))  # one significant digit
        return (
            f"use fewer points, or fewer edges than {self.edge_count:,} with a smaller "
            "n_neighbors or radius"
        )


def has_memory_for_graph(edge_count: int, context: ExecutionContext) -> bool:
    """Return whether a graph of `edge_count` edges fits in the available memory."""
    return edge_count * _BYTES_PER_EDGE <= get_available_memory(context.max_memory)


def _format_gigabytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.{2 if byte_count < 1e9 else 1}f} GB"
