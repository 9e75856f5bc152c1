"""A progress bar in bytes, shown only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console


@contextmanager
def bar(label: str, total: int | None, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Gives a function that advances the bar, from any thread."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    columns = progress.BarColumn(), progress.DownloadColumn(binary_units=True), progress.TimeRemainingColumn()
    with progress.Progress(
        label, *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as shown:
        task = shown.add_task(label, total=total, completed=done)
        yield lambda size: shown.advance(task, size)
