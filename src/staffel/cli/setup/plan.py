"""The command `staffel plan`."""

import dataclasses
import math
from contextlib import suppress
from typing import Any

import click

from staffel.cli.display import plan_json, plan_text
from staffel.cli.display.output import Command, json_option, print_json, say, warn
from staffel.errors import InputError
from staffel.plan.calibration import calibrate, store_calibration
from staffel.plan.estimate.hardware import Gpu, catalogue, require_machine
from staffel.plan.failures import DAY, Delays
from staffel.plan.measured_delays import with_measurements
from staffel.plan.plan_report import PlanOptions, PlanReport, build_report
from staffel.run import registry
from staffel.run.directory import Run, Submission
from staffel.spec.notation import parse_seconds
from staffel.spec.plugins.tracebacks import blaming_plugins
from staffel.workloads.megatron import plan_spec


def _seconds(_context: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if text in ("0", "0s"):
        return 0
    with suppress(ValueError):
        # To Slurm a bare number is minutes, which nobody means by a deadline.
        if not text.strip().isdecimal() and math.isfinite(seconds := parse_seconds(text)):
            return seconds
    raise click.BadParameter(f"{text} is not a time with a unit. Write it like 30d, 12h, 10m or 20s.")


@click.command(cls=Command, context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("target", metavar="SPEC_OR_RUN", required=False)
@click.argument("overrides", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--gpu", "names", metavar="NAME", multiple=True, help="Plan for this GPU. Several, or `all`, compare.")
@click.option("--search", is_flag=True, help="Rank the layouts that fit.")
@click.option("--top", default=10, type=click.IntRange(1), show_default=True, help="How many of them are shown.")
@click.option("--deadline", metavar="TIME", callback=_seconds, help="Find the nodes that end in this time, as 30d.")
@click.option("--calibrate", "run", metavar="RUN", help="Store the speed that this run had, for its site's plans.")
@click.option("--save-time", "save", metavar="TIME", callback=_seconds, help="How long a save holds up the training.")
@click.option("--restart-time", "restart", metavar="TIME", callback=_seconds, help="From a start to the first step.")
@click.option("--queue-time", "queue", metavar="TIME", callback=_seconds, help="The wait between two jobs.")
@json_option
@blaming_plugins()
def plan(target: str | None, overrides: tuple[str, ...], names: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Predict whether a spec fits, how fast it trains, and what it costs."""
    gpus, asked = _gpus(names), _plan_options(options)
    run = registry.find_run(options["run"]) if options["run"] else None
    if not (target := target or (str(run.path) if run else None)):
        raise InputError("Name a spec, as in `staffel plan teuken7b`, or a run after --calibrate.")
    measured = _calibrate(run, target, overrides, gpus) if run else {}
    reports, refusals = _reports(target, overrides, gpus, asked)
    warn(*reports[0].warnings)
    if as_json:
        return print_json(plan_json.content(reports, refusals, asked) | measured)
    if len(gpus) > 1:
        return click.echo("\n".join(plan_text.comparison_lines(reports, refusals, asked)))
    click.echo("\n".join(plan_text.report_lines(reports[0], asked, options["top"])))


def _gpus(names: tuple[str, ...]) -> list[Gpu | None]:
    """Return the GPUs that --gpu names. None stands for the site's own."""
    listed = [name for text in names for name in (catalogue() if text.lower() == "all" else text.split(","))]
    return list({gpu.name: gpu for gpu in map(plan_spec.named_gpu, listed)}.values()) or [None]


def _plan_options(options: dict[str, Any]) -> PlanOptions:
    if options["deadline"] == 0:
        raise InputError("No run ends in no time. Give --deadline a length, such as 30d.")
    delays = Delays(**{name: options[name] for name in ("save", "restart", "queue") if options[name] is not None})
    return PlanOptions(options["search"], options["deadline"] and options["deadline"] / DAY, delays)


def _reports(
    target: str, overrides: tuple[str, ...], gpus: list[Gpu | None], asked: PlanOptions
) -> tuple[list[PlanReport], dict[str, str]]:
    """Return a report for each GPU that can run the spec, and each other GPU's refusal. Raise if there is no report."""
    reports, refusals = [], {}
    for gpu in gpus:
        try:
            spec, warnings = plan_spec.load_for_plan(target, overrides, gpu, any_layout=asked.search)
            found, delays = plan_spec.find_target(target), asked.delays
            if isinstance(found, Submission):
                delays = with_measurements(delays, found, spec)
            reports.append(build_report(spec, warnings, dataclasses.replace(asked, delays=delays)))
        except InputError as error:
            refusals[gpu.name if gpu else ""] = str(error)
    if not reports:
        raise InputError("\n".join(dict.fromkeys(refusals.values())))
    return reports, refusals


def _calibrate(run: Run, target: str, overrides: tuple[str, ...], gpus: list[Gpu | None]) -> dict[str, Any]:
    found = calibrate(run, gpus[0] if len(gpus) == 1 else None)
    # Check the spec first, so that a refusal leaves the stored settings unchanged.
    require_machine(plan_spec.load_for_plan(target, overrides, gpus[0])[0])
    path = store_calibration(found)
    say(
        f"{found.steps:,} steps took a median of {found.measured_seconds:.3g} s, and the plan gave "
        f"{found.predicted_seconds:.3g} s. site.speed={found.speed} for {found.site} is now in {path}.\n"
    )
    return {"calibration": {**dataclasses.asdict(found), "speed": found.speed}}
