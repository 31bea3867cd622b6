"""Words the report's times, causes and events."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from staffel.run import events
from staffel.run.events import Event
from staffel.spec.secret_detection import SecretMasker

_MOST_LETTERS = 400


@dataclass(frozen=True)
class Cause:
    title: str
    colour: str
    meaning: str


CAUSES = {
    "training": Cause("Training", "#2f9e77", "Steps that count"),
    "validation": Cause("Validation", "#8fd3b9", "Losses on held-out data"),
    "saves": Cause("Saves", "#3b82c4", "Ranks held up by checkpoints"),
    "between_steps": Cause("Between steps", "#a9cbe8", "Logging, agreeing, profiling"),
    "repeated_steps": Cause("Repeated steps", "#f08c3a", "Done again later, or abandoned"),
    "start_up": Cause("Start-up", "#edc948", "Checks, staging, imports, loading, warm-up"),
    "shut_down": Cause("Shut-down", "#b89b6a", "After the last save"),
    "hangs": Cause("Hangs", "#9350b8", "From the last progress until the watchdog had acted"),
    "failures": Cause("Failure detection", "#d6404e", "From the last progress until a fault was known"),
    "queue": Cause("Queue", "#b4bcc8", "Waiting for Slurm"),
    "stopped": Cause("Stopped", "#6b7585", "Waiting for a user to submit again"),
    "idle_spares": Cause("Idle spares", "#e3a3c4", "Allocated, with no rank"),
    "unexplained": Cause("Unexplained", "#22272e", "No record says what went on"),
}


def duration(seconds: float) -> str:
    if abs(seconds) < 59.95:
        return f"{round(seconds, 1) + 0:.1f} s"
    if seconds < 0:
        return f"-{duration(-seconds)}"
    if seconds < 3599.5:
        return "{} min {} s".format(*divmod(round(seconds), 60))
    if seconds < 48 * 3600:
        return "{} h {} min".format(*divmod(round(seconds / 60), 60))
    return "{} d {} h".format(*divmod(round(seconds / 3600), 24))


def amount(number: float, total: float | None = None) -> str:
    """Format a number with as many decimals as its total needs, so that a column lines up."""
    size = number if total is None else total
    decimals = sum(size < limit for limit in (1000, 100, 10)) if size else 0
    return f"{round(number, decimals) + 0:,.{decimals}f}"


def percent(share: float) -> str:
    return f"{round(share, 3) + 0:.1%}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def timestamp_milliseconds(epoch_seconds: float) -> str:
    """Format a time with this machine's present UTC offset, so that a change to summer time bends no timeline."""
    local = datetime.fromtimestamp(epoch_seconds, datetime.now().astimezone().tzinfo)
    return local.replace(tzinfo=None).isoformat(" ", "milliseconds")


def timestamp(epoch_seconds: float) -> str:
    return timestamp_milliseconds(epoch_seconds)[:-4]


def zone() -> str:
    return datetime.now().astimezone().tzname() or "local time"


def event_title(event: Event) -> str:
    title = event.kind
    if isinstance(event, events.Failure):
        title = "failure" if event.cause == "unknown" else event.cause
    elif isinstance(event, events.Ended):
        title = event.state
    return title.replace("_", " ")


def event_text(event: Event, censor: SecretMasker) -> str:
    """Describe an event in one line. A kind that has no wording here shows its fields."""
    details = event.details()
    if isinstance(event, events.Submitted):
        back = f", going back to step {event.from_step}" if event.from_step else ""
        head = f"Submission {event.submission}" + (f" by {event.user}" if event.user else "")
        text = "; ".join([head + back, *map(censor.mask_change, event.changes)])
    elif isinstance(event, events.Ended):
        text = censor.mask_text(event.detail or "")
    elif isinstance(event, events.Slow):
        text = f"{_plain(event.hosts)}: {event.slowdown} times as slow as its peers"
    elif isinstance(event, events.Excluded):
        text = censor.mask_text(f"{_plain(event.hosts)}: {event.reason}")
    elif message := details.get("detail") or details.get("message"):
        text = censor.mask_text(str(message))
    else:
        values = {name: censor.mask_value(name, _plain(value)) for name, value in details.items() if value is not None}
        text = "; ".join(f"{name.replace('_', ' ')} {value}" for name, value in values.items())
    return text if len(text) <= _MOST_LETTERS else f"{text[:_MOST_LETTERS]}…"


def _plain(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
