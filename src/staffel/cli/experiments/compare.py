"""`staffel compare`."""

from typing import Any

import click

from staffel.cli.display.comparison_text import comparison_lines
from staffel.cli.display.output import Command, json_option, print_json, say
from staffel.cli.experiments.ground_options import ground_options
from staffel.errors import InputError
from staffel.report.comparison.ranking import compare_runs
from staffel.report.comparison.result import ComparedRun, Comparison
from staffel.report.comparison.targets import find_runs


@click.command(cls=Command)
@click.argument("targets", metavar="RUN_OR_DIR...", nargs=-1, required=True)
@ground_options
@json_option
def compare(
    targets: tuple[str, ...], weights: dict[str, float] | None, tokens: int | None, final: bool, as_json: bool
) -> None:
    """Rank runs by their loss on the same validation data, at the same token count."""
    runs, swept_keys = find_runs(targets)
    comparison = compare_runs(runs, weights=weights, tokens=tokens, final=final, swept_keys=swept_keys)
    say("\n".join([*comparison_lines(comparison), comparison.verdict]))
    if as_json:
        print_json(_as_json(comparison))
    if not comparison.is_comparable:
        click.get_current_context().exit(InputError.exit_status)


def _as_json(comparison: Comparison) -> dict[str, Any]:
    groups = [
        {"runs": [str(run.run_dir) for run in group.runs], "mean": group.mean, "spread": group.spread}
        for group in comparison.groups
    ]
    return {
        "runs": list(map(_run_json, comparison.runs)),
        "winner": comparison.winner and str(comparison.winner.run_dir),
        **{name: getattr(comparison, name) for name in ("verdict", "notes", "unit", "weights", "tokens", "keys")},
        "groups": groups,
        **({} if comparison.is_comparable else {"error": comparison.verdict}),
    }


def _run_json(run: ComparedRun) -> dict[str, Any]:
    unranked = dict.fromkeys(("tokens", "step", "validation_loss", "validation_losses", "bits_per_byte"))
    return {
        "run_dir": str(run.run_dir),
        **{name: getattr(run, name) for name in ("name", "state", "differences", "reason", "has_cooled_down")},
        **(vars(run.result) if run.result else unranked),
        "final": run.final and vars(run.final),
        "scores": [score.to_json() for score in run.scores],
    }
