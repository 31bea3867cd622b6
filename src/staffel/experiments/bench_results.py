"""What the variants of a `staffel bench` measured, read from their run directories."""

import dataclasses
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from staffel.errors import StorageError
from staffel.plan.calibration import LEAST_STEPS, WARM_UP_STEPS
from staffel.report.submission_status import query_status
from staffel.run.directory import Bench, Submission, read_json, write_json

# Variants that differ in nothing but these are one job at several sizes.
SIZE_KEYS = ("job.nodes", "job.ranks_per_node")


@dataclass(frozen=True)
class Figures:
    step_seconds: float | None = None
    tokens_per_second: float | None = None
    mfu: float | None = None
    memory_gib: float | None = None
    joules_per_token: float | None = None
    scaling_efficiency: float | None = None


@dataclass(frozen=True)
class Variant:
    """As it is known before it runs. `settings` are what sets it apart from the spec."""

    number: int
    settings: list[str]
    ranks: int = 0
    global_batch: int = 0
    predicted: Figures = field(default_factory=Figures)
    refusal: str | None = None

    @property
    def label(self) -> str:
        return " ".join(self.settings) or "the spec's own"

    @property
    def family(self) -> str:
        return " ".join(each for each in self.settings if each.partition("=")[0] not in SIZE_KEYS)


@dataclass(frozen=True)
class Listing:
    name: str
    on_gpus: bool
    is_weak: bool
    variants: list[Variant]

    @classmethod
    def of(cls, bench: Bench) -> "Listing":
        content = read_json(bench.listing)
        try:
            variants = [Variant(**each | {"predicted": Figures(**each["predicted"])}) for each in content["variants"]]
            return cls(**content | {"variants": variants})
        except (KeyError, TypeError):
            raise StorageError(f"{bench.listing} is no bench's list. Name the spec, for a new bench.") from None

    def store(self, bench: Bench) -> None:
        write_json(bench.listing, dataclasses.asdict(self))


@dataclass(frozen=True)
class Row:
    variant: Variant
    state: str
    detail: str | None
    steps: int = 0  # Those that count.
    measured: Figures = field(default_factory=Figures)
    predicted: Figures = field(default_factory=Figures)


def rows_of(bench: Bench) -> list[Row]:
    rows = [_row(each, bench.run(each.number).last_submission()) for each in Listing.of(bench).variants]
    return [_with_efficiency(row, rows) for row in rows]


def measure(lines: Sequence[dict[str, Any]]) -> Figures:
    """Energy is a mean, since its counter ticks too coarsely for a short step."""
    figures = {name: [line[name] for line in lines if line[name] is not None] for name in ("mfu", "energy_joules")}
    peaks = [line["peak_memory_gib"] for line in lines if line["peak_memory_gib"] is not None]
    tokens, joules = lines[0]["tokens"] / lines[0]["step"], figures["energy_joules"]
    return Figures(
        step_seconds=statistics.median(line["step_seconds"] for line in lines),
        tokens_per_second=statistics.median(line["tokens_per_second"] for line in lines),
        mfu=statistics.median(figures["mfu"]) if figures["mfu"] else None,
        memory_gib=max(peaks, default=None),
        joules_per_token=statistics.mean(joules) / tokens if joules else None,
    )


def _row(variant: Variant, submission: Submission | None) -> Row:
    if not submission:
        return Row(variant, "refused", variant.refusal or "Its directory is gone.", predicted=variant.predicted)
    now = query_status(submission)
    lines = [line for line in submission.run.metrics.read() if line["step"] > WARM_UP_STEPS and "profiled" not in line]
    if len(lines) < LEAST_STEPS:
        detail = now.detail or f"{len(lines)} steps count, and a figure needs {LEAST_STEPS}."
        return Row(variant, now.state, detail, len(lines), predicted=variant.predicted)
    return Row(variant, now.state, now.detail, len(lines), measure(lines), variant.predicted)


def _with_efficiency(row: Row, rows: Sequence[Row]) -> Row:
    """A rank's speed, as a share of that in the family's smallest job that was measured."""
    family = [each for each in rows if each.variant.family == row.variant.family and each.measured.tokens_per_second]
    if len({each.variant.ranks for each in family}) < 2:
        return row
    smallest = min(family, key=lambda each: each.variant.ranks)

    def rated(own: Figures, base: Figures) -> Figures:
        if not own.tokens_per_second or not base.tokens_per_second:
            return own
        share = own.tokens_per_second / row.variant.ranks / (base.tokens_per_second / smallest.variant.ranks)
        return dataclasses.replace(own, scaling_efficiency=share)

    measured, predicted = rated(row.measured, smallest.measured), rated(row.predicted, smallest.predicted)
    return dataclasses.replace(row, measured=measured, predicted=predicted)
