"""Shows the progress of long work: as a bar on a terminal, and otherwise as an occasional line."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from staffel.spec.notation import format_bytes

_BAR_SECONDS, _LINE_SECONDS = 0.2, 10


@contextmanager
def byte_progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a progress callback that takes the bytes done and the total. Short work shows nothing."""
    shown, bar, has_terminal = time.monotonic(), None, sys.stderr.isatty()

    def report(done: int, total: int) -> None:
        nonlocal shown, bar
        if time.monotonic() - shown < (_BAR_SECONDS if has_terminal else _LINE_SECONDS):
            return
        shown = time.monotonic()
        if not has_terminal:
            return print(f"{title}: {format_bytes(done)} of {format_bytes(total)}", file=sys.stderr)
        bar = bar or closing.enter_context(_bar(title))
        bar.update(bar.task_ids[0], completed=done, total=total, refresh=True)

    with ExitStack() as closing:
        yield report


def _bar(title: str) -> Any:
    from rich import progress
    from rich.console import Console

    rates = (progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn())
    bar = progress.Progress(
        title, progress.BarColumn(), *rates, console=Console(stderr=True), transient=True, auto_refresh=False
    )
    bar.add_task(title)
    return bar
