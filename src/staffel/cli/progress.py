"""Shows how far a long piece of work is: as a bar on a terminal, and elsewhere as a line now and then."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

from staffel.spec.notation import format_bytes

_LINE_SECONDS = 10


@contextmanager
def byte_progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes the bytes done, and those in all. Nothing shows until it is called."""
    console, printed = Console(stderr=True, highlight=False), time.monotonic()
    columns = (TextColumn(title), BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal)
    task = bar.add_task(title)

    def report(done: int, total: int) -> None:
        nonlocal printed
        bar.start()
        bar.update(task, completed=done, total=total)
        if time.monotonic() - printed > (0.1 if console.is_terminal else _LINE_SECONDS):
            printed = time.monotonic()
            if console.is_terminal:
                return bar.refresh()
            console.print(f"{title}: {format_bytes(done)} of {format_bytes(total)}")

    try:
        yield report
    finally:
        if console.is_terminal:
            bar.stop()
