"""A progress bar for long-running commands."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def open_progress_bar() -> Iterator[Callable[[float, str], None]]:
    """Yield a callback of `(fraction, stage)` that draws a bar if standard error is a terminal."""
    from tqdm import tqdm

    bar_format = "{desc:<15} {percentage:3.0f}% |{bar}| {elapsed}"
    with tqdm(total=1.0, bar_format=bar_format, disable=None, leave=False, miniters=0) as bar:

        def update_progress(fraction: float, stage: str) -> None:
            bar.set_description_str(stage, refresh=not bar.disable and stage != bar.desc)
            bar.update(fraction - bar.n)

        yield update_progress
