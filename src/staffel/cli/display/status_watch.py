"""Shows a status again and again, for `staffel status --watch`."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from staffel.cli.display.terminal import harmless, show, until_ctrl_c
from staffel.report.status.polling import SlurmAnswerCache
from staffel.run.directory import Run

_PAUSE_SECONDS = 3.0
# Without a terminal, an unchanged state is printed again only this often.
_PRINT_SECONDS = 60


class Screen(NamedTuple):
    """One look at the runs."""

    lines: list[str]
    active: set[str]  # The directories of the runs that may be under way.
    states: Sequence[object]  # A change in these is news, unlike a further step.


@until_ctrl_c()
def keep_live(runs: Callable[[], list[Run]], look: Callable[[Sequence[Run]], Screen]) -> None:
    """Show the runs' statuses until none of them is active."""
    (_redraw if sys.stdout.isatty() else _append)(_updates(runs, look))


def _updates(runs: Callable[[], list[Run]], look: Callable[[Sequence[Run]], Screen]) -> Iterator[Screen]:
    cache, were_active = SlurmAnswerCache(), set[str]()
    while True:
        with cache.answers_for(current_runs := runs()).reused():
            screen = look(current_runs)
        if were_active - screen.active:
            # A cached answer may lack a job that was just queued, so ask Slurm again before showing a run as ended.
            cache.forget()
        else:
            yield screen
            if not screen.active:
                return
            time.sleep(_PAUSE_SECONDS)
        were_active = screen.active


def _redraw(updates: Iterator[Screen]) -> None:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    if (console := Console()).is_dumb_terminal:
        return _append(updates)
    with Live(console=console, auto_refresh=False) as live:
        for screen in updates:
            live.update(Text("\n".join(map(harmless, screen.lines))), refresh=True)


def _append(updates: Iterator[Screen]) -> None:
    shown, printed = None, 0.0
    for screen in updates:
        if screen.states != shown or time.monotonic() - printed >= _PRINT_SECONDS:
            show([time.strftime("--- %Y-%m-%d %H:%M:%S"), *screen.lines])
            shown, printed = screen.states, time.monotonic()
