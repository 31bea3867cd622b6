"""Fits a ladder's results, judges the fit, and forecasts the final loss of the target or of a run like it."""

import time
from collections.abc import Iterator

from staffel.data.corpus.datasets import stored_datasets
from staffel.errors import InputError, StaffelError
from staffel.experiments.ladder.budget import FARTHEST_FORECAST
from staffel.experiments.ladder.data_limits import repetition_warnings
from staffel.experiments.ladder.law import HIGHEST_EXPONENT, LOWEST_EXPONENT, Fit
from staffel.experiments.ladder.results import LadderResults, left_out_lines
from staffel.experiments.ladder.rungs import check_target
from staffel.experiments.ladder.scaling import multiplied_parameters, training_tokens, with_values
from staffel.run.directory import Run
from staffel.run.loss_forecast import LossEstimate, LossForecast, RungLoss, differing_premises, premises_of
from staffel.spec.schema.trainer import Spec

# The losses' relative scatter around the fit above which `forecast` warns, and above which it refuses.
_POOR_SCATTER, _USELESS_SCATTER = 0.01, 0.04
_WIDE_RANGE = 0.1
# `by_length` halves the target's tokens so many times.
_HALVINGS = 6


def fit_results(results: LadderResults) -> Fit:
    """Return the fit, or raise StaffelError if the rungs follow no scaling law."""
    fit = Fit(list(results.points.values()))
    if fit.scatter > _USELESS_SCATTER:
        raise StaffelError(
            f"The rungs follow no scaling law, so there is no forecast. {_describe_scatter(results, fit)} "
            "`staffel report` on the ladder shows their curves: look for spikes, and for rungs that are too short."
        )
    return fit


def forecast_target(results: LadderResults, fit: Fit) -> LossForecast:
    return _forecast(results, fit, results.target, results.record.premises, [])


def forecast_run(results: LadderResults, fit: Fit, run: Run) -> LossForecast:
    """Return the forecast for a run as it is now. It may differ from the target only in keys that the ladder scales."""
    last = run.require_submission()
    spec, record = last.spec(), results.record
    changed = differing_premises(record.premises, spec)
    foreign = [key for key in changed if key not in record.scaled_keys]
    known = {(dataset.name, dataset.fingerprint) for dataset in results.datasets}
    if foreign or known != {(dataset.name, dataset.fingerprint) for dataset in stored_datasets(last)}:
        raise InputError(
            f"{run.path} differs from the ladder's target in {', '.join(foreign) or 'its token files'}, so the ladder "
            "says nothing about it. Make a ladder from the run's own spec."
        )
    check_target(spec)
    warnings = []
    if changed:
        warnings.append(
            f"The run differs from the ladder's target in {', '.join(changed)}. The forecast is for the run's own size "
            "and length, and assumes that its batch size and schedule suit it as well as the target's suit the target."
        )
    samples, seed = results.target.validation_samples, results.target.validation.seed
    if (spec.validation_samples, spec.validation.seed) != (samples, seed):
        warnings.append(
            "The run validates on other samples than the rungs did, which adds noise that the range does not cover. "
            f"Give it validation.samples={samples} and validation.seed={seed}."
        )
    like_run = with_values(results.target, {"model": spec.model, "train": spec.train, "data.phases": spec.data.phases})
    return _forecast(results, fit, like_run, premises_of(spec), warnings)


def _forecast(results: LadderResults, fit: Fit, spec: Spec, premises: dict, warnings: list[str]) -> LossForecast:
    parameters, tokens = multiplied_parameters(spec), training_tokens(spec)
    by_length = [fit.estimate(parameters, -(-tokens // 2**shift)) for shift in range(_HALVINGS, -1, -1)]
    rungs = [
        RungLoss(name, *point, fit.law.loss(point.parameters, point.tokens)) for name, point in results.points.items()
    ]
    warnings = [
        *warnings,
        *left_out_lines(results.left_out),
        *_fit_warnings(results, fit, parameters, by_length[-1]),
        *repetition_warnings("The target", spec, results.datasets),
    ]
    return LossForecast(
        ladder_dir=str(results.directory),
        made_epoch_seconds=round(time.time(), 3),
        parameters=parameters,
        steps=spec.train.steps,
        final=by_length[-1],
        by_length=by_length,
        weights=results.weights,
        rungs=rungs,
        warnings=warnings,
        premises=premises,
    )


def _fit_warnings(results: LadderResults, fit: Fit, parameters: int, final: LossEstimate) -> Iterator[str]:
    if fit.scatter > _POOR_SCATTER:
        yield f"The law fits poorly. {_describe_scatter(results, fit)}"
    for what, exponent in (("parameters", fit.law.alpha), ("tokens", fit.law.beta)):
        if not 1.01 * LOWEST_EXPONENT < exponent < 0.99 * HIGHEST_EXPONENT:
            yield f"The rungs do not show how the loss falls with the {what}: the exponent is at its bound."
    if fit.backtest_error is None:
        yield "With only three sizes, the law cannot be tried on a size that it has not seen, so the range is a guess."
    beyond = parameters * final.tokens / max(point.parameters * point.tokens for point in fit.points)
    if beyond > FARTHEST_FORECAST:
        yield f"The target has {beyond:,.0f} times the largest rung's compute. Add larger rungs, with --share."
    elif final.high > (1 + _WIDE_RANGE) * final.loss:
        yield "The range is too wide to judge a run by. Add larger rungs, with --share."


def _describe_scatter(results: LadderResults, fit: Fit) -> str:
    name, worst = max(results.points.items(), key=lambda entry: abs(fit.error(entry[1])))
    return f"The rungs scatter by {fit.scatter:.1%} around the fit, and {name} is off by {fit.error(worst):+.1%}."
