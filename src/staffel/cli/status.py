"""`staffel status`."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import click

from staffel.cli.output import Command, command_line, json_option, print_json
from staffel.errors import StaffelError
from staffel.report.status import Status, status_of
from staffel.run import registry
from staffel.run.directory import Run


@click.command(cls=Command)
@click.argument("run", required=False)
@json_option
def status(run: str | None, as_json: bool) -> None:
    """Show where a run stands, or all of your runs."""
    if run is not None:
        found = status_of(registry.find_run(run))
        return print_json(dataclasses.asdict(found)) if as_json else click.echo("\n".join(describe(found)))
    everything = list(_all_runs())
    if as_json:
        return print_json({"runs": [dataclasses.asdict(each) for each in everything]})
    width = max((len(each.name) for each in everything), default=0)
    for each in everything:
        click.echo(f"{each.name:{width}}  {each.state:8}  {f'{each.step:,}/{each.steps:,}':>17}  {each.run_dir}")
    if not everything:
        click.echo(f"You have no runs yet. Try: {command_line('submit', 'tiny')}")


def describe(found: Status) -> Iterator[str]:
    job = f" (job {found.job_id})" if found.job_id else ""
    yield f"{found.name}: {found.state}{job}, at step {found.step:,} of {found.steps:,}"
    rows = {
        "Cause" if found.cause else "Note": ": ".join(filter(None, (found.cause, found.detail))),
        "Loss": found.loss and f"{found.loss:.4f}",
        "Validation": found.validation_loss and f"{found.validation_loss:.4f}",
        "Checkpoint": f"step {found.checkpoint_step:,}" if found.checkpoint_step else "none",
        "Archive": found.archive_step and f"step {found.archive_step:,}",
        "Attempt": found.attempt,
        "Setback": _setback(found),
        "Successor": ", ".join(found.successors),
        "Excluded": ", ".join(found.excluded),
        "Run": found.run_dir,
    }
    yield from (f"  {title:11} {text}" for title, text in rows.items() if text)
    yield from (f"warning: {warning}" for warning in found.warnings)
    if found.state in ("failed", "running"):
        yield f"Logs: {command_line('logs', Path(found.run_dir))}"
    if found.cause == "memory":
        yield f"What would fit: {command_line('diagnose', Path(found.run_dir))}"
    if found.state in ("failed", "stopped"):
        yield f"To continue: {command_line('submit', Path(found.run_dir))}"


def _setback(found: Status) -> str | None:
    """The last one, unless it is the cause that is shown already."""
    if not (last := found.last_setback) or last["detail"] in (found.detail or ""):
        return None
    return f"after step {last['step']:,}, {last['cause']}: {last['detail']}"


def _all_runs() -> Iterator[Status]:
    for run in registry.known_runs():
        try:
            yield status_of(Run.open(run.path))
        except (StaffelError, OSError) as error:
            click.echo(f"warning: {run.path}: {error}", err=True)
