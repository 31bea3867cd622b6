"""`staffel bench`."""

import importlib
import importlib.util
import signal
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from staffel.bundled.extras import install_extra
from staffel.cli.display import bench_text
from staffel.cli.display.follow import follow_job, follow_process
from staffel.cli.display.output import Command, command_line, json_option, print_json, say, warn
from staffel.cli.display.progress_bar import byte_progress
from staffel.errors import InputError, StaffelError
from staffel.experiments.bench_results import SIZE_KEYS, Listing, Row, rows_of
from staffel.experiments.bench_runs import Draft, draft_bench
from staffel.experiments.bench_variants import Sweep
from staffel.plan.calibration import LEAST_STEPS, WARM_UP_STEPS
from staffel.report.status.polling import EndWatch
from staffel.report.submission_status import query_status
from staffel.run import sharing
from staffel.run.directory import Bench, Submission
from staffel.spec.loading import layers
from staffel.submit import start
from staffel.submit.existing_run.continuation import Consent
from staffel.submit.existing_run.stopping import request_stop
from staffel.supervise.job.outcome import Outcome

_TOP, _STEPS, _PAUSE_SECONDS = 4, 10, 0.5


@click.command(cls=Command)
@click.argument("target", metavar="SPEC")
@click.argument("overrides", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--top", type=click.IntRange(1), help=f"How many of the planner's layouts to try.  [default: {_TOP}]")
@click.option("--grid", metavar="KEY=A,B...", multiple=True, help="Try these values instead. Several are crossed.")
@click.option("--nodes", metavar="N,N...", help="Try these numbers of nodes instead, with the same global batch.")
@click.option("--weak", is_flag=True, help="Let the global batch grow with the ranks.")
@click.option("--steps", type=click.IntRange(WARM_UP_STEPS + LEAST_STEPS), help=f"Of each run.  [default: {_STEPS}]")
@click.option("--assume-fits", is_flag=True, help="Also try what the plan finds too large for the GPUs.")
@click.option("--dry-run", is_flag=True, help="Show the variants and their cost, and write nothing.")
@click.option("--stop", is_flag=True, help="End the jobs of an earlier bench.")
@json_option
def bench(target: str, overrides: tuple[str, ...], stop: bool, as_json: bool, **options: Any) -> None:
    """Measure short runs of a spec's variants. Given an earlier bench's directory, wait for it and show its table."""
    if (found := Bench(Path(target).resolve())).exists():
        if overrides or any(options.values()):
            raise InputError(f"{target} is an earlier bench, which cannot be changed. For a new one, name the spec.")
    elif stop or not (path := layers.find_spec(target)):
        raise InputError(f"{target} is no earlier bench's directory{'' if stop else ', and no spec'}.")
    else:
        with tempfile.TemporaryDirectory() as workshop:
            consent, dry_run = Consent(assume_fits=options["assume_fits"]), options["dry_run"]
            draft = draft_bench(path, overrides, _sweep(options), consent, Path(workshop), dry_run=dry_run)
            _offer(draft)
            if dry_run:
                return _show_dry_run(draft, as_json)
            found = _freeze(draft, Path(workshop))
    submissions = [each for it in Listing.of(found).variants if (each := found.run(it.number).last_submission())]
    if stop:
        _stop(submissions)
    _carry_out(found, submissions)
    if not _show(found, as_json) and not stop:
        click.get_current_context().exit(1)


def _sweep(options: dict[str, Any]) -> Sweep:
    grid = [*options["grid"], *([f"job.nodes={options['nodes']}"] if options["nodes"] is not None else [])]
    if grid and options["top"]:
        raise InputError("--top counts the planner's layouts, and --grid and --nodes replace those. Leave one out.")
    if options["weak"] and not any(axis.partition("=")[0] in SIZE_KEYS for axis in grid):
        raise InputError("--weak needs jobs of several sizes. Add --nodes, or --grid job.ranks_per_node=1,2.")
    return Sweep(grid, options["top"] or _TOP, options["weak"], options["steps"] or _STEPS)


def _offer(draft: Draft) -> None:
    warn(*dict.fromkeys(each for proposal in draft.proposals.values() for each in proposal.warnings))
    say("\n".join(bench_text.offer(draft)))


def _show_dry_run(draft: Draft, as_json: bool) -> None:
    for line in bench_text.refusals(draft.listing):
        say(line)
    if as_json:
        rows = [
            Row(each, "refused" if each.refusal else "planned", each.refusal, predicted=each.predicted)
            for each in draft.listing.variants
        ]
        print_json({"variants": list(map(bench_text.row_json, rows)), "cost": bench_text.cost(draft)})


def _freeze(draft: Draft, workshop: Path) -> Bench:
    for proposal in draft.proposals.values():
        start.ensure_trainer(proposal.spec)
        with byte_progress("staging") as report:
            start.stage_from_here(proposal, report)
    draft.freeze(workshop)
    say(f"If you leave, come back with: {command_line('bench', draft.bench.path)}\n")
    return draft.bench


def _is_waiting(submission: Submission) -> bool:
    return all(event["event"] == "submitted" for event in submission.events())


def _stop(submissions: Sequence[Submission]) -> None:
    """The last first, so that none starts on the nodes that another gives up."""
    for submission in reversed(submissions):
        with sharing.writing_to(submission.run):
            if _is_waiting(submission):
                Outcome("stopped").record(submission)
            else:
                request_stop(submission)


def _carry_out(bench: Bench, submissions: Sequence[Submission]) -> None:
    try:
        for submission in submissions:
            if submission.spec().on_slurm:
                _queue(submission)
            elif not _run_here(submission):
                raise KeyboardInterrupt
        _await(submissions)
    except KeyboardInterrupt:
        again = command_line("bench", bench.path)
        click.echo(f"To go on with the bench: {again}\nTo end all of its jobs: {again} --stop", err=True)
        raise SystemExit(128 + signal.SIGINT) from None


def _queue(submission: Submission) -> None:
    # A refusal is recorded as the run's end, and so becomes its row.
    with suppress(InputError):
        if _is_waiting(submission):
            with sharing.writing_to(submission.run):
                say(f"#{submission.run.path.name} is queued as job {start.queue(submission)[0]}.")


def _run_here(submission: Submission) -> bool:
    """Returns whether to go on: Ctrl-C stops the run, and with it the bench."""
    if not _is_waiting(submission):
        follow_job(submission.run)
        return True
    say(f"#{submission.run.path.name} is running.")
    with sharing.writing_to(submission.run):
        follow_process(submission, start.start_locally(submission))
    return not submission.run.stop_file.exists()


def _await(submissions: Sequence[Submission]) -> None:
    watches = {each: EndWatch(each) for each in submissions if each.spec().on_slurm}
    while watches:
        for submission in [each for each, watch in watches.items() if watch.has_ended()]:
            del watches[submission]
            say(f"#{submission.run.path.name} has {query_status(submission).state}.")
        time.sleep(_PAUSE_SECONDS if watches else 0)


def _show(bench: Bench, as_json: bool) -> bool:
    """Returns whether anything was measured."""
    listing, rows = Listing.of(bench), rows_of(bench)
    say("\n".join(["", *bench_text.table(listing, rows)]))
    for row in rows:
        if row.state == "failed":
            say(f"The logs of #{row.variant.number}: {command_line('logs', bench.run(row.variant.number).path)}")
    has_figures = any(row.measured.tokens_per_second for row in rows)
    plot = _plot(bench, listing, rows) if has_figures else None
    if as_json:
        print_json({"bench_dir": str(bench.path), "plot": plot, "variants": list(map(bench_text.row_json, rows))})
    return has_figures


def _plot(bench: Bench, listing: Listing, rows: Sequence[Row]) -> str | None:
    try:
        if not importlib.util.find_spec("matplotlib") and install_extra("plot"):
            importlib.invalidate_caches()
        from staffel.experiments.bench_plot import draw

        draw(listing, rows, bench.plot)
    except (ImportError, OSError, StaffelError) as error:
        remedy = "Install Staffel's `plot` extra, and name this bench again." if isinstance(error, ImportError) else ""
        warn(f"there is no plot: {error}. {remedy}".strip())
        return None
    say(f"The plot: {bench.plot}")
    return str(bench.plot)
