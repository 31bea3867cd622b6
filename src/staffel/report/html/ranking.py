"""Builds the table of several runs, in the order of `staffel compare`, and a sweep's outcomes for its charts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from staffel.report.comparison.result import ComparedRun, Comparison
from staffel.report.html import tables
from staffel.report.html.charts.sweep import Outcome, sweep_charts
from staffel.report.html.content import RunReport
from staffel.run.sweep import Sweep
from staffel.spec.notation import format_count

_BLEND_KEY = "data.sets"
_LENGTH_KEYS = {"train.steps", "train.tokens", "train.epochs"}
_MOST_DATASET_COLUMNS = 8
# A run's own losses are on its own blend, and so have no place beside the common ones.
_TITLES = [title for title in tables.HEADLINE_TITLES if title != "Loss"]


@dataclass(frozen=True)
class Column:
    title: str
    cells: list[str]  # One for each of the comparison's runs.


class Ranking:
    """Words a comparison. `reports` lacks the runs that cannot be read."""

    def __init__(self, comparison: Comparison, reports: Sequence[RunReport]) -> None:
        self._comparison, self._runs = comparison, comparison.runs
        self._reports: Mapping[Path, RunReport] = {report.run.path: report for report in reports}

    def key_columns(self) -> list[Column]:
        return [Column(key, [self._value(run, key) for run in self._runs]) for key in self._comparison.keys]

    def result_columns(self) -> list[Column]:
        """Return the columns of the losses and the scores, without those that are empty."""
        return [column for column in (*self._losses(), *self._scores()) if any(column.cells)]

    def progress_columns(self) -> list[Column]:
        headlines = [tables.headline(report) if report else {} for report in map(self._report, self._runs)]
        titles = {title: title for title in _TITLES}
        if not self._comparison.is_comparable:
            titles = {"Loss": "Own training loss"} | titles
        columns = [
            Column(shown, [headline[title][0] if title in headline else "" for headline in headlines])
            for title, shown in titles.items()
        ]
        return [column for column in columns if any(column.cells)]

    def unranked(self) -> dict[str, list[str]]:
        """Return the names of the runs without a rank, by the reason."""
        names: dict[str, list[str]] = {}
        for run in self._runs:
            if run.reason:
                names.setdefault(self._masked(run, run.reason), []).append(run.name)
        return names

    def sweep_section(self, sweep: Sweep) -> dict[str, Any]:
        """Return a sweep's charts, and the sentence that says what they show."""
        comparison = self._comparison
        # At one token count, a longer run would only show that it has not cooled down yet.
        is_at_ends = bool(_LENGTH_KEYS & set(sweep.swept_keys) and any(run.final for run in self._runs))
        keys = list(dict.fromkeys(map(self._charted_key, sweep.swept_keys)))
        members = {sweep.run(member).path: member for member in sweep.members}
        outcomes = []
        for run in self._runs:
            if report := self._report(run):
                given = sweep.swept_values(members[run.run_dir])
                values = {key: self._swept_value(run, report, key, given) for key in keys}
                point = None if run.has_diverged else run.final if is_at_ends else run.result
                outcomes.append(Outcome(values, point.value if point else None, run.has_diverged))
        absent = len(self._runs) - sum(outcome.loss is not None or outcome.has_diverged for outcome in outcomes)
        ground = f"Final validation loss in {comparison.unit}, each run at its own length."
        return {
            "charts": sweep_charts(outcomes, keys),
            "ground": ground if is_at_ends and comparison.tokens else comparison.ground,
            "absent": absent,
        }

    def _charted_key(self, key: str) -> str:
        """Return the key under which a swept key is charted. All keys of the datasets make up one blend."""
        return _BLEND_KEY if f"{key}.".startswith(f"{_BLEND_KEY}.") and _BLEND_KEY in self._comparison.keys else key

    def _swept_value(self, run: ComparedRun, report: RunReport, key: str, given: Mapping[str, str]) -> str:
        """Return a key's value as the user wrote it, or else as the run's spec has it."""
        if key == _BLEND_KEY and key in run.differences:
            return self._value(run, key)
        if key in given:
            return report.masker.mask_value(key, given[key])
        return tables.spec_values(report).get(key, "unset")

    def _losses(self) -> Iterator[Column]:
        comparison, results = self._comparison, [run.result for run in self._runs]
        is_in_nats = comparison.unit == "nats per token"
        values = [("" if one.step else "~") + f"{one.value:.4f}" if one else "" for one in results]
        yield Column("Validation loss" if is_in_nats else "Bits per byte", values)
        groups = {run.run_dir: group for group in comparison.groups if group.runs[1:] for run in group.runs}
        seeds = [groups.get(run.run_dir) for run in self._runs]
        yield Column("Seeds' mean", [f"{group.mean:.4f}" if group else "" for group in seeds])
        yield Column("Seeds' spread", [f"{group.spread:.4f}" if group else "" for group in seeds])
        # A dataset's loss is in nats per token, which means another thing for each tokenizer.
        if is_in_nats and 1 < len(comparison.weights) <= _MOST_DATASET_COLUMNS:
            for name in comparison.weights:
                yield Column(name, [f"{one.validation_losses[name]:.4f}" if one else "" for one in results])
        if any(run.result and run.final and run.final != run.result for run in self._runs):
            finals = [run.final for run in self._runs]
            yield Column("Final", [f"{one.value:.4f} at {format_count(one.tokens)}" if one else "" for one in finals])

    def _scores(self) -> Iterator[Column]:
        """Yield a column for each measure, with the scores of the checkpoints that are compared."""
        scores = [{one.measure.label: one for one in run.scores if not one.group} for run in self._runs]
        for label in sorted({label for of_run in scores for label in of_run}):
            yield Column(label, [tables.score_text(of_run[label]) if label in of_run else "" for of_run in scores])

    def _value(self, run: ComparedRun, key: str) -> str:
        if key not in run.differences:
            return ""
        value = run.differences[key]
        return "unset" if value is None else self._masked(run, tables.value_text(value))

    def _masked(self, run: ComparedRun, text: str) -> str:
        return report.masker.mask_text(text) if (report := self._report(run)) else text

    def _report(self, run: ComparedRun) -> RunReport | None:
        return self._reports.get(run.run_dir)
