"""`staffel status`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import click

from staffel.cli.display.output import Command, command_line, json_option, print_json, warn
from staffel.cli.display.status_text import describe, table
from staffel.cli.display.status_watch import Screen, keep_live
from staffel.cli.display.sweep_status_text import describe_sweep
from staffel.cli.display.terminal import show
from staffel.cluster.scheduler import slurm
from staffel.errors import InputError, StaffelError, explained
from staffel.report.status.run_status import MAYBE_ACTIVE_STATES, Status, read_status
from staffel.report.status.sweep_status import read_sweep_status
from staffel.run import registry
from staffel.run.directory import Run
from staffel.run.files.journal import parsed_once
from staffel.run.sweep import Sweep

_MOST_CHARACTERS = 400  # Of each problem.


@click.command(cls=Command)
@click.argument("run", required=False)
@click.option("--watch", "-w", is_flag=True, help="Keep it live, until no run is under way.")
@click.option("--check", is_flag=True, help="For cron: print a line for each run in trouble, and then exit with 1.")
@json_option
def status(run: str | None, watch: bool, check: bool, as_json: bool) -> None:
    """Show where a run or a sweep stands, or all of your runs."""
    if watch and (check or as_json):
        raise InputError(f"--watch does not go with {'--check' if check else '--json'}, which answers once.")
    if run is not None and (sweep := Sweep.find(run)):
        with parsed_once(), slurm.AnswerCache().reused():
            return _watch_sweep(sweep) if watch else _show_sweep(sweep, check=check, as_json=as_json)
    named = None if run is None else registry.find_run(run)

    def runs() -> list[Run]:
        return [named] if named else registry.known_runs()

    def read_statuses(runs: Sequence[Run]) -> list[Status]:
        return [read_status(named)] if named else _readable_statuses(runs)

    def render(statuses: list[Status]) -> list[str]:
        if not statuses:
            return [f"You have no runs yet. Try: {command_line('submit', 'tiny')}"]
        return list(describe(statuses[0])) if named else table(statuses)

    def look(runs: Sequence[Run]) -> Screen:
        statuses = read_statuses(runs)
        active = {each.run_dir for each in statuses if each.state in MAYBE_ACTIVE_STATES and each.submission}
        states = [(each.run_dir, each.state, each.phase, each.detail, each.job_id, each.attempt) for each in statuses]
        return Screen(render(statuses), active, states)

    with parsed_once(), slurm.AnswerCache().reused():
        if watch:
            return keep_live(runs, look)
        if check:
            checked = [*runs(), *(() if named else registry.purged_runs())]
            return _show_check([_check_run(run, bool(named)) for run in checked], as_json=as_json)
        statuses = read_statuses(runs())
    if not as_json:
        return show(render(statuses))
    entries = [dataclasses.asdict(entry) for entry in statuses]
    print_json(entries[0] if named else {"runs": entries})


def _show_sweep(sweep: Sweep, *, check: bool, as_json: bool) -> None:
    status = read_sweep_status(sweep)
    if not check:
        return print_json(status.as_json()) if as_json else show(describe_sweep(status))
    # The runs that are not started share one cause, and get one line.
    troubles = [{"kind": "sweep", "detail": status.stall}] if status.stall else []
    own = {"name": sweep.name, "run_dir": str(sweep.path), "troubles": troubles}
    started = [sweep.run(run.name) for run in status.runs if not run.is_unstarted]
    return _show_check([own, *(_check_run(run, is_named=True) for run in started)], as_json=as_json)


def _watch_sweep(sweep: Sweep) -> None:
    def runs() -> list[Run]:
        # Another `staffel sweep` may add runs meanwhile.
        return list(map(sweep.run, Sweep.open(sweep.path).members))

    def look(_runs: Sequence[Run]) -> Screen:
        status = read_sweep_status(Sweep.open(sweep.path))
        active = {run.run_dir for run in status.runs if run.state in MAYBE_ACTIVE_STATES}
        return Screen(list(describe_sweep(status)), active, [(run.state, run.job_id) for run in status.runs])

    keep_live(runs, look)


def _readable_statuses(runs: Sequence[Run]) -> list[Status]:
    statuses = []
    for run in runs:
        try:
            statuses.append(read_status(Run.open(run.path)))
        except (StaffelError, OSError) as error:
            warn(f"{run.path.name} is left out. {explained(error)}")
    return statuses


def _show_check(results: list[dict[str, Any]], *, as_json: bool) -> None:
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
