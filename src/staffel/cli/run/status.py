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
from staffel.report.status.run_status import Status, read_status
from staffel.run import registry
from staffel.run.directory import Run
from staffel.run.files.journal import parsed_once

_MOST_CHARACTERS = 400  # Of each problem.


@click.command(cls=Command)
@click.argument("run", required=False)
@click.option("--watch", "-w", is_flag=True, help="Keep it live, until no run is under way.")
@click.option("--check", is_flag=True, help="For cron: print a line for each run in trouble, and then exit with 1.")
@json_option
def status(run: str | None, watch: bool, check: bool, as_json: bool) -> None:
    """Show where a run stands, or all of your runs."""
    if watch and (check or as_json):
        raise InputError(f"--watch does not go with {'--check' if check else '--json'}, which answers once.")
    named = None if run is None else registry.find_run(run)

    def runs() -> list[Run]:
        return [named] if named else registry.known_runs()

    def read_statuses(runs: Sequence[Run]) -> list[Status]:
        return [read_status(named)] if named else _readable_statuses(runs)

    def render(statuses: list[Status]) -> list[str]:
        if not statuses:
            return [f"You have no runs yet. Try: {command_line('submit', 'tiny')}"]
        return list(describe(statuses[0])) if named else table(statuses)

    with parsed_once(), slurm.AnswerCache().reused():
        if watch:
            return keep_live(runs, read_statuses, render)
        if check:
            return _check(runs(), is_named=bool(named), as_json=as_json)
        statuses = read_statuses(runs())
    if not as_json:
        return show(render(statuses))
    entries = [dataclasses.asdict(entry) for entry in statuses]
    print_json(entries[0] if named else {"runs": entries})


def _readable_statuses(runs: Sequence[Run]) -> list[Status]:
    statuses = []
    for run in runs:
        try:
            statuses.append(read_status(Run.open(run.path)))
        except (StaffelError, OSError) as error:
            warn(f"{run.path.name} is left out. {explained(error)}")
    return statuses


def _check(runs: Sequence[Run], *, is_named: bool, as_json: bool) -> None:
    results = [_check_run(run, is_named) for run in (*runs, *(() if is_named else registry.purged_runs()))]
    troubled = [result for result in results if result["troubles"]]
    nothing_checked = None if results else _nothing_to_check()
    if as_json:
        print_json({"healthy": not (troubled or nothing_checked), "detail": nothing_checked, "runs": results})
    elif nothing_checked:
        show([nothing_checked])
    else:
        show(f"{run['name']}: {' '.join(map(_brief, run['troubles']))} ({run['run_dir']})" for run in troubled)
    if troubled or nothing_checked:
        click.get_current_context().exit(1)


def _nothing_to_check() -> str:
    return (
        f"Nothing was checked: {registry.location()} lists no run that exists. "
        "If your shell's profile sets XDG_STATE_HOME, set it in the crontab too, or name the run's directory."
    )


def _check_run(run: Run, is_named: bool) -> dict[str, Any]:
    from staffel.report.health.problems import Problem, find_problems, problems_of_purged_run

    try:
        if run.exists():
            run_status = read_status(Run.open(run.path))
            name, problems = run_status.name, find_problems(run, run_status, is_named=is_named)
        else:
            name, problems = run.path.name, problems_of_purged_run(run)
    except (StaffelError, OSError) as error:
        name, problems = run.path.name, [Problem("unreadable", explained(error))]
    return {"name": name, "run_dir": str(run.path), "troubles": [dataclasses.asdict(problem) for problem in problems]}


def _brief(problem: dict[str, str]) -> str:
    detail = " ".join(problem["detail"].split())
    return f"[{problem['kind']}] {detail[:_MOST_CHARACTERS]}{'...' * (len(detail) > _MOST_CHARACTERS)}"
