"""A run's status, and the table of all runs, as lines for people."""

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from staffel.cli.display.output import command_line
from staffel.cli.display.terminal import can_show, harmless
from staffel.report.run_state import ACTIVE
from staffel.report.status.run_status import Status, WarningGroup
from staffel.report.status.times import date, span
from staffel.spec.notation import format_count
from staffel.supervise.diagnosis.verdict import named

_BLOCKS, _ASCII_BLOCKS = "▁▂▃▄▅▆▇█", "_.-~=*%#"
_MOST_NOTICES = 4
_MOST_CHARACTERS = 1500
_COLUMNS = ("NAME", "STATE", "STEP", "DONE", "LOSS", "TOKENS/S", "MFU", "FINISH", "JOB", "NOTE", "DIRECTORY")
_NUMBER_COLUMNS = ("STEP", "DONE", "LOSS", "TOKENS/S", "MFU")


def describe(found: Status) -> Iterator[str]:
    return map(harmless, _lines(found, time.time()))


def table(runs: Sequence[Status]) -> list[str]:
    """Those that are under way come first, and then the most recent. Empty columns are left out."""
    ordered = sorted(
        runs, key=lambda it: (it.state not in ACTIVE, -max(it.last_step_time or 0, it.submitted_time or 0))
    )
    columns = []
    for title, *cells in zip(_COLUMNS, *([harmless(cell) for cell in _row(each)] for each in ordered), strict=True):
        if any(cells):
            width, align = max(map(len, (title, *cells))), ">" if title in _NUMBER_COLUMNS else "<"
            columns.append([f"{cell:{align}{width}}" for cell in (title, *cells)])
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def _lines(found: Status, now: float) -> Iterator[str]:
    job = f" (job {found.job_id})" if found.job_id else ""
    yield f"{found.name}: {found.state}{job}, at step {found.step:,} of {found.steps:,}"
    is_queues = found.state == "queued" and found.waiting and (found.detail or "").startswith("Slurm's reason")
    rows = {
        "Cause" if found.cause else "Note": not is_queues and ": ".join(filter(None, (found.cause, found.detail))),
        "Queue": found.state == "queued" and _queue(found, now),
        "Progress": _progress(found, now),
        "Loss": _loss(found),
        "Validation": found.validation_step and f"{found.validation_loss:.4f} at step {found.validation_step:,}",
        "Speed": _speed(found),
        "Finish": _finish(found, now),
        "Checkpoint": _checkpoint(found, now),
        "Archive": found.archive_step and f"step {found.archive_step:,}",
        "Attempt": found.attempt and f"{found.attempt}{f', {found.phase}' if found.phase else ''}",
        "Failure": _failure(found, now),
        "Successor": _successors(found),
        "Excluded": named(found.excluded, 16),
        "Submitted": _submitted(found),
        "W&B": found.wandb_url,
        "Run": found.run_dir,
    }
    for title, text in rows.items():
        for number, line in enumerate(_cut(text).split("\n") if text else ()):
            yield f"  {'' if number else title:11} {line}"
    yield from _warnings(found.notices, now)
    yield from _next_steps(found)


def _next_steps(found: Status) -> Iterator[str]:
    if found.state in ("failed", "running"):
        yield f"Logs: {command_line('logs', Path(found.run_dir))}"
    if found.cause == "memory":
        yield f"What would fit: {command_line('diagnose', Path(found.run_dir))}"
    if found.state in ("failed", "stopped"):
        yield f"To continue: {command_line('submit', Path(found.run_dir))}"


def _queue(found: Status, now: float) -> str:
    if not found.waiting:
        return ""
    wait = found.waiting[0]
    reason = f"{wait.meaning} ({wait.reason})" if wait.meaning else f"Slurm's reason: {wait.reason}"
    if wait.expected_start:
        return f"{reason}\nSlurm expects it to start {date(wait.expected_start)}, in {span(wait.expected_start - now)}"
    return reason if wait.is_stuck else f"{reason}\nSlurm has no estimate of its start"


def _progress(found: Status, now: float) -> str:
    if not found.tokens:
        return ""
    last = f", last step {span(now - found.last_step_time)} ago" if found.last_step_time else ""
    return f"{_share(found)}: {format_count(found.tokens)} of {format_count(found.total_tokens)} tokens{last}"


def _share(found: Status) -> str:
    """Never 100% before the end."""
    return f"{found.tokens * 1000 // found.total_tokens / 10:.1f}%" if found.total_tokens else ""


def _loss(found: Status) -> str:
    if found.loss is None:
        return ""
    if len(values := [loss for _, loss in found.loss_curve]) < 2:
        return f"{found.loss:.4f}"
    return f"{found.loss:.4f}  {_sparkline(values)}"


def _sparkline(values: Sequence[float]) -> str:
    """The first twentieth is off the scale, or its steep fall would flatten all the rest."""
    blocks = _BLOCKS if can_show(_BLOCKS) else _ASCII_BLOCKS
    low, high = min(values), max(values[len(values) // 20 :])
    heights = (min(1.0, (value - low) / ((high - low) or 1)) for value in values)
    return f"{''.join(blocks[round(each * (len(blocks) - 1))] for each in heights)}  (scale {low:.2f} to {high:.2f})"


def _speed(found: Status) -> str:
    if not found.tokens_per_second:
        return ""
    mfu = f", MFU {found.mfu:.1%}" if found.mfu else ""
    past = "" if found.phase in ("training", "stopping") else ", when it last trained"
    return f"{format_count(found.tokens_per_second)} tokens/s{mfu}{past}"


def _finish(found: Status, now: float) -> str:
    if not found.finish_time:
        return f"after {span(found.seconds_left)} of training at the last pace" if found.seconds_left else ""
    start = " from its expected start" if found.state == "queued" else ""
    text = f"{date(found.finish_time)}, in {span(found.finish_time - now)}, if it keeps this pace{start} with no break"
    if (later := found.finish_time_with_breaks) and later - found.finish_time > max(120, (later - now) / 50):
        text += f"\n{date(later)}, if queues and restarts cost as much as in its last week"
    return text


def _checkpoint(found: Status, now: float) -> str:
    if not found.checkpoint_step:
        return "none"
    age = f", {span(now - found.checkpoint_time)} ago" if found.checkpoint_time else ""
    return f"step {found.checkpoint_step:,}{age}"


def _failure(found: Status, now: float) -> str:
    """The last one, unless it is the cause that is shown already."""
    if not (last := found.last_failure) or (found.cause and (last["detail"] or "") in (found.detail or "")):
        return ""
    step = "" if last["step"] is None else f", after step {last['step']:,}"
    earlier = f", in submission {last['submission']}" if last["submission"] != found.submission else ""
    return f"{span(now - last['time'])} ago{step}{earlier}\n{last['cause']}: {last['detail']}"


def _successors(found: Status) -> str:
    stuck = [f"{it.job_id}: {it.meaning}" for it in found.waiting if it.is_stuck and it.job_id in found.successors]
    return "\n".join(filter(None, (named(found.successors, 8), *stuck[:1])))


def _submitted(found: Status) -> str:
    by = f" by {found.submitted_by}" if found.submitted_by else ""
    return f"{date(found.submitted_time)}{by}, as submission {found.submission}" if found.submitted_time else ""


def _warnings(notices: Sequence[WarningGroup], now: float) -> Iterator[str]:
    for notice in notices[-_MOST_NOTICES:]:
        times = f"{notice.count:,} like it, the last " if notice.count > 1 else ""
        age = f" ({times}{span(now - notice.time)} ago)" if notice.time else ""
        yield f"warning: {_cut(' '.join(notice.message.splitlines()))}{age}"
    if earlier := sum(notice.count for notice in notices[:-_MOST_NOTICES]):
        yield f"warning: --json has {earlier:,} more."


def _cut(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."


def _row(found: Status) -> tuple[str, ...]:
    is_training = found.phase == "training"
    waits_for = found.waiting[0].reason[:30] if found.state == "queued" and found.waiting else None
    return (
        found.name,
        found.state,
        f"{found.step:,}/{found.steps:,}",
        _share(found),
        "" if found.loss is None else f"{found.loss:.4f}",
        format_count(found.tokens_per_second) if is_training and found.tokens_per_second else "",
        f"{found.mfu:.1%}" if is_training and found.mfu else "",
        date(found.finish_time) if found.finish_time else "",
        (found.job_id or "") if found.state in ACTIVE else "",
        found.cause or waits_for or ("" if is_training else found.phase or ""),
        min(found.run_dir, os.path.relpath(found.run_dir), key=lambda path: (path.startswith(".."), len(path))),
    )
