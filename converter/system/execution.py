"""Resource limits and progress reporting for long computations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from threading import Lock
from typing import Self

from converter.system.cores import count_usable_cores, run_in_threads

# Receives the completed fraction of the computation and the name of the current stage.
# It may be called from any thread, but never concurrently.
ProgressCallback = Callable[[float, str], object]


@dataclass(frozen=True)
class ExecutionContext:
    """The resources that a stage of a computation may use, and its range of the total progress.

    Parameters
    ----------
    progress : ProgressCallback, optional
        Receives the progress reports.
    threads : int
        The maximum number of threads.
    max_memory : float, optional
        The memory limit of the whole process, in bytes.
    stage_name : str
        The name that is passed to `progress`.
    start, end : float
        The total progress at which this stage starts and ends.
    """

    progress: ProgressCallback | None = None
    threads: int = field(default_factory=count_usable_cores)
    max_memory: float | None = None
    stage_name: str = ""
    start: float = 0.0
    end: float = 1.0

    def start_stage(self, name: str, start: float, end: float) -> Self:
        """Report the start of a nested stage.

        Parameters
        ----------
        name : str
            The name of the nested stage.
        start, end : float
            The fractions of the current stage that it spans.

        Returns
        -------
        ExecutionContext
            The context of the nested stage.
        """
        start, end = self._to_total_progress(start), self._to_total_progress(end)
        stage = replace(self, stage_name=name, start=start, end=end)
        stage.report_progress(0)
        return stage

    def report_progress(self, fraction: float) -> None:
        """Report that `fraction` of this stage is complete."""
        if self.progress:
            self.progress(self._to_total_progress(fraction), self.stage_name)

    def run_tasks[Task](self, function: Callable[[Task], object], tasks: Sequence[Task]) -> None:
        """Call `function` on every task in parallel, and report progress after each.

        Parameters
        ----------
        function : callable
            Takes one task. It must release the GIL to run in parallel.
        tasks : sequence
            The tasks, which should be of similar size.
        """
        completed_counter, progress_lock = count(1), Lock()

        def run_task(task: Task) -> None:
            function(task)
            with progress_lock:
                self.report_progress(next(completed_counter) / len(tasks))

        run_in_threads(run_task, tasks, self.threads)

    def _to_total_progress(self, fraction: float) -> float:
        return self.start * (1 - fraction) + self.end * fraction


def make_slices(length: int, size: int) -> list[slice]:
    """Split `range(length)` into consecutive slices of at most `size` indices."""
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]
