"""Keeps a status live."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence

from staffel.cli.display.terminal import show, until_ctrl_c
from staffel.report.run_state import ACTIVE
from staffel.report.status.polling import RareQuestions
from staffel.report.status.run_status import Status
from staffel.run.directory import Run

_PAUSE_SECONDS = 3.0
# Without a terminal, progress alone is printed this rarely.
_PRINT_SECONDS = 60

Look = Callable[[Sequence[Run]], list[Status]]
Text = Callable[[list[Status]], list[str]]


@until_ctrl_c()
def keep_live(runs: Callable[[], list[Run]], look: Look, text: Text) -> None:
    """Until no run is under way."""
    (_redraw if sys.stdout.isatty() else _append)(_rounds(runs, look), text)


def _rounds(runs: Callable[[], list[Run]], look: Look) -> Iterator[list[Status]]:
    questions, were_live = RareQuestions(), set[str]()
    while True:
        with questions.answers_for(present := runs()).reused():
            found = look(present)
        live = {each.run_dir for each in found if each.state in (*ACTIVE, "unknown") and each.submission}
        if were_live - live:
            # An old answer lacks a job that was queued a moment ago, and would make the run seem over.
            questions.forget()
        else:
            yield found
            if not live:
                return
            time.sleep(_PAUSE_SECONDS)
        were_live = live


def _redraw(rounds: Iterator[list[Status]], text: Text) -> None:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text as Plain

    if (console := Console()).is_dumb_terminal:
        return _append(rounds, text)
    with Live(console=console, auto_refresh=False) as screen:
        for found in rounds:
            screen.update(Plain("\n".join(text(found))), refresh=True)


def _append(rounds: Iterator[list[Status]], text: Text) -> None:
    shown, printed = None, 0.0
    for found in rounds:
        states = [(it.run_dir, it.state, it.phase, it.detail, it.job_id, it.attempt) for it in found]
        if states != shown or time.monotonic() - printed >= _PRINT_SECONDS:
            show([time.strftime("--- %Y-%m-%d %H:%M:%S"), *text(found)])
            shown, printed = states, time.monotonic()
