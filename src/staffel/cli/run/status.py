"""`staffel status`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import click

from staffel.cli.display.output import Command, command_line, json_option, print_json, warn
from staffel.cli.display.status_text import describe, table
from staffel.cli.display.status_watch import keep_live
from staffel.cli.display.terminal import show
from staffel.cluster.scheduler import slurm
from staffel.errors import InputError, StaffelError, explained
from staffel.report.status.run_status import Status, status_of
from staffel.run import registry
from staffel.run.directory import Run
from staffel.run.journal import parsed_once
from staffel.run.registry import find_run

_MOST_CHARACTERS = 400  # Of each trouble.


@click.command(cls=Command)
@click.argument("run", required=False)
@click.option("--watch", "-w", is_flag=True, help="Keep it live, until no run is under way.")
@click.option("--check", is_flag=True, help="For cron: print a line for each run in trouble, and then exit with 1.")
@json_option
def status(run: str | None, watch: bool, check: bool, as_json: bool) -> None:
    """Show where a run stands, or all of your runs."""
    if watch and (check or as_json):
        raise InputError(f"--watch does not go with {'--check' if check else '--json'}, which answers once.")
    named = None if run is None else find_run(run)
    runs = (lambda: [named]) if named else registry.known_runs
    look, text = (_each, lambda found: list(describe(found[0]))) if named else (_those_readable, _listing)
    with parsed_once(), slurm.Answers().reused():
        if watch:
            return keep_live(runs, look, text)
        if check:
            return _check(runs(), is_named=bool(named), as_json=as_json)
        found = look(runs())
    if not as_json:
        return show(text(found))
    print_json(dataclasses.asdict(found[0]) if named else {"runs": [dataclasses.asdict(each) for each in found]})


def _each(runs: Sequence[Run]) -> list[Status]:
    return [status_of(run) for run in runs]


def _those_readable(runs: Sequence[Run]) -> list[Status]:
    found = []
    for run in runs:
        try:
            found.append(status_of(Run.open(run.path)))
        except (StaffelError, OSError) as error:
            warn(f"{run.path.name} is left out. {explained(error)}")
    return found


def _listing(found: list[Status]) -> list[str]:
    return table(found) if found else [f"You have no runs yet. Try: {command_line('submit', 'tiny')}"]


def _check(runs: Sequence[Run], *, is_named: bool, as_json: bool) -> None:
    results = [_checked(run, is_named) for run in (*runs, *(() if is_named else registry.remains()))]
    troubled = [each for each in results if each["troubles"]]
    blind = None if results else _nothing_to_check()
    if as_json:
        print_json({"healthy": not (troubled or blind), "detail": blind, "runs": results})
    elif blind:
        show([blind])
    else:
        show(f"{each['name']}: {' '.join(map(_brief, each['troubles']))} ({each['run_dir']})" for each in troubled)
    if troubled or blind:
        click.get_current_context().exit(1)


def _nothing_to_check() -> str:
    return (
        f"Nothing was checked: {registry.location()} lists no run that exists. "
        "If your shell's profile sets XDG_STATE_HOME, set it in the crontab too, or name the run's directory."
    )


def _checked(run: Run, is_named: bool) -> dict[str, Any]:
    from staffel.report.health.problems import Trouble, troubles_of, troubles_of_remains

    try:
        if run.exists():
            found = status_of(Run.open(run.path))
            name, troubles = found.name, troubles_of(run, found, is_named=is_named)
        else:
            name, troubles = run.path.name, troubles_of_remains(run)
    except (StaffelError, OSError) as error:
        name, troubles = run.path.name, [Trouble("unreadable", explained(error))]
    return {"name": name, "run_dir": str(run.path), "troubles": [dataclasses.asdict(each) for each in troubles]}


def _brief(trouble: dict[str, str]) -> str:
    detail = " ".join(trouble["detail"].split())
    return f"[{trouble['kind']}] {detail[:_MOST_CHARACTERS]}{'...' * (len(detail) > _MOST_CHARACTERS)}"
