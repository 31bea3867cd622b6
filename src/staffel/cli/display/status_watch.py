"""Shows a status again and again, for `staffel status --watch`."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence

from staffel.cli.display.terminal import show, until_ctrl_c
from staffel.report.status.polling import SlurmAnswerCache
from staffel.report.status.run_status import MAYBE_ACTIVE_STATES, Status
from staffel.run.directory import Run

_PAUSE_SECONDS = 3.0
# Without a terminal, an unchanged state is printed again only this often.
_PRINT_SECONDS = 60

ReadStatuses = Callable[[Sequence[Run]], list[Status]]
Render = Callable[[list[Status]], list[str]]


@until_ctrl_c()
def keep_live(runs: Callable[[], list[Run]], read_statuses: ReadStatuses, render: Render) -> None:
    """Show the runs' statuses until none of them is active."""
    (_redraw if sys.stdout.isatty() else _append)(_updates(runs, read_statuses), render)


def _updates(runs: Callable[[], list[Run]], read_statuses: ReadStatuses) -> Iterator[list[Status]]:
    cache, were_live = SlurmAnswerCache(), set[str]()
    while True:
        with cache.answers_for(current_runs := runs()).reused():
            statuses = read_statuses(current_runs)
        live = {status.run_dir for status in statuses if status.state in MAYBE_ACTIVE_STATES and status.submission}
        if were_live - live:
            # A cached answer may lack a job that was just queued, so ask Slurm again before showing a run as ended.
            cache.forget()
        else:
            yield statuses
            if not live:
                return
            time.sleep(_PAUSE_SECONDS)
        were_live = live


def _redraw(updates: Iterator[list[Status]], render: Render) -> None:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    if (console := Console()).is_dumb_terminal:
        return _append(updates, render)
    with Live(console=console, auto_refresh=False) as screen:
        for statuses in updates:
            screen.update(Text("\n".join(render(statuses))), refresh=True)


def _append(updates: Iterator[list[Status]], render: Render) -> None:
    shown, printed = None, 0.0
    for statuses in updates:
        states = [
            (status.run_dir, status.state, status.phase, status.detail, status.job_id, status.attempt)
            for status in statuses
        ]
        if states != shown or time.monotonic() - printed >= _PRINT_SECONDS:
            show([time.strftime("--- %Y-%m-%d %H:%M:%S"), *render(statuses)])
            shown, printed = states, time.monotonic()
