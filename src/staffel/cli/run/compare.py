"""`staffel compare`."""

from typing import Any

import click

from staffel.cli.display.comparison_text import comparison_lines
from staffel.cli.display.output import Command, json_option, print_json, say
from staffel.errors import InputError
from staffel.report.comparison.ranking import compare_runs
from staffel.report.comparison.result import ComparedRun, Comparison
from staffel.report.comparison.targets import find_runs
from staffel.spec.notation import parse_count, parse_number


@click.command(cls=Command)
@click.argument("targets", metavar="RUN_OR_DIR...", nargs=-1, required=True)
@click.option(
    "--weights", metavar="NAME=W,...", help="Weigh the datasets so, and leave out the others. Unset: equally."
)
@click.option(
    "--tokens", metavar="COUNT", help="Compare at this count, such as 20B. Unset: the highest that is shared."
)
@click.option("--final", is_flag=True, help="Take each finished run at its own end, whatever its token count.")
@json_option
def compare(targets: tuple[str, ...], weights: str | None, tokens: str | None, final: bool, as_json: bool) -> None:
    """Rank runs by their loss on the same validation data, at the same token count."""
    runs, swept_keys = find_runs(targets)
    comparison = compare_runs(
        runs, weights=_weights(weights), tokens=_count(tokens), final=final, swept_keys=swept_keys
    )
    say("\n".join([*comparison_lines(comparison), comparison.verdict]))
    if as_json:
        print_json(_as_json(comparison))
    if not comparison.is_comparable:
        click.get_current_context().exit(InputError.exit_status)


def _weights(text: str | None) -> dict[str, float] | None:
    if text is None:
        return None
    weights = {}
    for entry in text.split(","):
        name, _, number = (part.strip() for part in entry.rpartition("="))
        try:
            weight = parse_number(number)
        except ValueError:
            name = ""
        if not name or name in weights:
            raise InputError(f"--weights {text}: give each dataset's name once, with a number, as in web=3,code=1.")
        weights[name] = weight
    return weights


def _count(text: str | None) -> int | None:
    try:
        return None if text is None else parse_count(text)
    except ValueError as error:
        raise InputError(f"--tokens {text} {error}.") from None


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
