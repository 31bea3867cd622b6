"""Declares what a comparison finds. `staffel compare`, the HTML report and Python all show these records."""

import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from staffel.run.scores import Score


@dataclass(frozen=True)
class Point:
    """A run's loss at one token count, on the comparison's datasets and with its weights."""

    tokens: int
    step: int | None  # None if the loss is interpolated between two validations.
    validation_loss: float  # In nats a token.
    validation_losses: dict[str, float]  # By the comparison's names for the datasets.
    bits_per_byte: float | None = None  # Only if the runs' tokenizers differ.

    @property
    def value(self) -> float:
        """The number that ranks the run, in the comparison's unit. Lower is better."""
        return self.validation_loss if self.bits_per_byte is None else self.bits_per_byte


@dataclass(frozen=True)
class ComparedRun:
    """One run of a comparison. It has either a `result`, or a `reason` why it is not ranked."""

    run_dir: Path
    name: str  # No other run of the comparison has it.
    state: str  # finished, stopped, failed or unfinished.
    differences: dict[str, Any]  # Its value of each of `Comparison.keys`.
    curve: list[Point] = field(default_factory=list)  # Its finite validations on the common ground, in order.
    result: Point | None = None
    reason: str | None = None  # A whole sentence.
    final: Point | None = None  # The validation of its last step, once it has finished.
    has_cooled_down: bool = False  # Whether its learning rate had stopped falling at `result`.
    scores: list[Score] = field(default_factory=list)  # The benchmark scores of the step of `result`.
    has_diverged: bool = False  # Whether that is why it has no rank. A run that has failed on a NaN counts too.


@dataclass(frozen=True)
class SeedGroup:
    """Ranked runs that differ only in their seeds, best first. A run without such siblings is a group of one."""

    runs: list[ComparedRun]

    @property
    def values(self) -> list[float]:
        return [run.result.value for run in self.runs if run.result]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)

    @property
    def spread(self) -> float | None:
        """The distance from the best seed to the worst, or None with one seed."""
        return max(self.values) - min(self.values) if len(self.runs) > 1 else None


@dataclass(frozen=True)
class Comparison:
    """Runs in their order on common ground, and all that a reader must know to trust that order."""

    runs: list[ComparedRun]  # Best first. Those that are not ranked come last.
    keys: list[str]  # The spec keys that differ.
    verdict: str  # Which run wins, or why none does, in whole sentences.
    groups: list[SeedGroup] = field(default_factory=list)  # By their means, best first.
    weights: dict[str, float] = field(default_factory=dict)  # Of the common datasets. They add up to 1.
    tokens: int | None = None  # The common token count. It is None if each run is taken at its own end.
    unit: Literal["nats per token", "bits per byte"] = "nats per token"
    ground: str = ""  # The datasets, their weights and the token count, in a sentence.
    notes: list[str] = field(default_factory=list)  # What is left out, or makes the order unsure.
    winner: ComparedRun | None = None  # None unless its lead is on equal ground, beyond the seeds' spread.

    @property
    def has_common_dataset_losses(self) -> bool:
        """Whether there are several datasets, whose own losses compare. They are in nats per token of one tokenizer."""
        return len(self.weights) > 1 and self.unit == "nats per token"

    @property
    def is_comparable(self) -> bool:
        """Whether any run is ranked. If not, `verdict` has the cause and the way out."""
        return bool(self.groups)
