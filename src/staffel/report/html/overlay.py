"""Reads what a report of several runs shows beyond the runs themselves: their comparison, and their sweep or ladder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from staffel.errors import InputError, StorageError
from staffel.report.comparison.ranking import compare_runs
from staffel.report.comparison.result import Comparison
from staffel.report.comparison.targets import find_runs
from staffel.run.directory import Run
from staffel.run.loss_forecast import LossForecast, read_forecast
from staffel.run.sweep import Sweep


@dataclass(frozen=True)
class Overlay:
    comparison: Comparison
    sweep: Sweep | None = None
    ladder: LossForecast | None = None  # The forecast that was fitted to these runs.
    problems: list[str] = field(default_factory=list)


def find_overlay(
    targets: Sequence[str], *, weights: Mapping[str, float] | None, tokens: int | None, final: bool
) -> tuple[list[Run], Overlay | None]:
    """Return the runs that the targets mean, and their overlay, which a single run outside a sweep does not have."""
    runs, swept_keys = find_runs(targets)
    sweep = Sweep.find(targets[0]) if len(set(targets)) == 1 and not Run(Path(targets[0])).exists() else None
    if not runs:
        raise InputError(f"{targets[0]} has no runs.")
    if len(runs) == 1 and not sweep:
        if weights or tokens is not None or final:
            raise InputError("--weights, --tokens and --final say how runs are compared. Name more than one run.")
        return runs, None
    try:
        ladder, problems = read_forecast(Run(sweep.path)) if sweep else None, []
    except StorageError as error:
        ladder, problems = None, [str(error)]
    if ladder and tokens is None:
        # The rungs were fitted at their ends, with the target's weights.
        weights, final = weights or ladder.weights, True
    comparison = compare_runs(runs, weights=weights, tokens=tokens, final=final, swept_keys=swept_keys)
    return runs, Overlay(comparison, sweep, ladder, problems)
