"""The command `staffel forecast`."""

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from staffel.bundled.extras import ensure_extra
from staffel.cli.display import ladder_text
from staffel.cli.display.output import Command, command_line, json_option, print_json, say, warn
from staffel.errors import InputError, as_staffel_error
from staffel.experiments.ladder.record import find_ladder
from staffel.run import registry, sharing
from staffel.run.directory import Run
from staffel.run.loss_forecast import LossForecast, default_ladder_dir
from staffel.spec.notation import parse_count, parse_number
from staffel.spec.plugins.tracebacks import blaming_plugins
from staffel.workloads.megatron.plan_spec import named_gpu

if TYPE_CHECKING:
    from staffel.experiments.ladder.budget import BudgetChoice
    from staffel.experiments.ladder.law import Fit
    from staffel.experiments.ladder.results import LadderResults


@click.command(cls=Command)
@click.argument("path", metavar="LADDER_DIR", type=click.Path(path_type=Path))
@click.option("--gpu-hours", "hours", metavar="N", help="Find the best size and length for this budget, such as 500k.")
@click.option("--gpu", "gpu_name", metavar="NAME", help="Plan the budget for this GPU. Unset: the site's.")
@click.option("--run", "run_name", metavar="RUN", help="Forecast this run as it is now, and store that for its report.")
@json_option
@blaming_plugins()
def forecast(path: Path, hours: str | None, gpu_name: str | None, run_name: str | None, as_json: bool) -> None:
    """Fit a scaling law to a ladder's rungs, and forecast its target's loss."""
    budget, directory = _budget(hours, gpu_name), find_ladder(path)
    run = registry.find_run(run_name) if run_name else None
    if not ensure_extra("fit", module="scipy"):
        raise InputError("A forecast needs scipy. Install Staffel with its `fit` extra.")
    # Imported late, since these need scipy.
    from staffel.experiments.ladder.budget import choose_for_budget
    from staffel.experiments.ladder.forecasting import fit_results, forecast_run, forecast_target
    from staffel.experiments.ladder.results import read_results

    results = read_results(directory, named_gpu(gpu_name) if gpu_name else None)
    fit = fit_results(results)
    found = forecast_run(results, fit, run) if run else forecast_target(results, fit)
    choice = choose_for_budget(results.target, results.datasets, fit, budget) if budget else None
    say("\n".join(ladder_text.forecast_lines(found, fit)))
    stored_in = _store_in_run(found, run) if run else _store_for_target(found, results, fit)
    warn(*found.warnings)
    if choice:
        say("\n".join(["", *ladder_text.budget_lines(choice)]))
        warn(*choice.warnings)
    if as_json:
        print_json(_as_json(found, fit, results, choice) | {"run_dir": stored_in and str(stored_in.path)})


def _budget(text: str | None, gpu_name: str | None) -> float | None:
    if text is None:
        if gpu_name:
            raise InputError("--gpu only changes what a budget buys. Add --gpu-hours.")
        return None
    for parse in (parse_count, parse_number):
        try:
            hours = parse(text)
        except ValueError:
            continue
        if 0 < hours < math.pow(10, 12):
            return hours
    raise InputError(f"--gpu-hours {text} is no budget. Write a number above 0, like 2500 or 1.5M.")


def _store_in_run(found: LossForecast, run: Run) -> Run:
    with sharing.writing_to(run):
        found.write(run.path)
    say(f"The forecast is stored in the run, and shown by: {command_line('report', run.path)}")
    return run


def _store_for_target(found: LossForecast, results: "LadderResults", fit: "Fit") -> Run | None:
    """Store the forecast in the ladder, and in the target's run if there is one. A failure is only a warning."""
    from staffel.experiments.ladder.forecasting import forecast_run

    run = Run(Path(results.record.target_run_dir))
    try:
        found.write(results.directory)
        if run.exists() and run.last_submission():
            return _store_in_run(forecast_run(results, fit, run), run)
    except (OSError, InputError) as error:
        warn(f"The forecast is not stored for the target's report. {as_staffel_error(error) or error}")
        return None
    if results.directory == default_ladder_dir(run.path).resolve():
        say(f"Once you submit the target as {run.path}, its report shows this forecast.")
    else:
        say(f"Once you submit the target, put this into its report: {command_line('forecast', results.directory)}")
    return None


def _as_json(
    found: LossForecast, fit: "Fit", results: "LadderResults", choice: "BudgetChoice | None"
) -> dict[str, Any]:
    stored = dataclasses.asdict(found)
    return {
        "ladder_dir": found.ladder_dir,
        "validation_loss": found.final.loss,
        "validation_loss_range": [found.final.low, found.final.high],
        "parameters": found.parameters,
        "tokens": found.final.tokens,
        "law": dataclasses.asdict(fit.law),
        "scatter": fit.scatter,
        "backtest_error": fit.backtest_error,
        **{name: stored[name] for name in ("weights", "rungs", "by_length", "warnings")},
        "left_out": results.left_out,
        "budget": choice and dataclasses.asdict(choice),
    }
