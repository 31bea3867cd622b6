"""Stores a ladder's forecast of a run's final validation loss, and finds the forecast that belongs to a run.

`staffel forecast` writes the file into the ladder's directory, and into the run's if the run exists.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from staffel.run.directory import Run
from staffel.run.files.json_files import read_json
from staffel.spec.schedule_lengths import COOLDOWN_KEYS, WARMUP_KEYS
from staffel.spec.schema.keys import from_json, leaves
from staffel.spec.schema.trainer import Spec
from staffel.system import atomic

FILE_NAME = "forecast.json"
# The keys that a forecast depends on, with all below them. The datasets count by name and weight, not by place.
_PREMISE_KEYS = (
    *("model", "optim", "megatron", "lora", "init_from.path", "data.phases", "validation.split"),
    *(f"train.{name}" for name in ("steps", "global_batch", "batch_ramp", "document_attention", "eod_loss", "losses")),
)
# `submit` fills these in, or turns them into steps.
_NO_PREMISE = ("optim.earlier", *WARMUP_KEYS[1:], *COOLDOWN_KEYS[1:])


@dataclass(frozen=True)
class LossEstimate:
    """The validation loss that a model would have after a whole schedule of so many tokens, with its range."""

    tokens: int
    loss: float
    low: float
    high: float


@dataclass(frozen=True)
class RungLoss:
    name: str
    parameters: int
    tokens: int
    loss: float
    fitted_loss: float


@dataclass(frozen=True)
class LossForecast:
    ladder_dir: str
    made_epoch_seconds: float
    parameters: int  # Those that a token is multiplied by, as for the rungs.
    steps: int
    final: LossEstimate  # At the target's last step.
    # The same model with shorter schedules, by rising tokens, and ending with `final`. A run lies above these until
    # its learning rate has decayed.
    by_length: list[LossEstimate]
    weights: dict[str, float]  # Each loss is the mean of the datasets' validation losses with these weights.
    rungs: list[RungLoss]
    warnings: list[str]
    premises: dict[str, Any]  # The target's `premises_of`.

    def broken_premises(self, spec: Spec) -> list[str]:
        """Return the keys in which a run's spec differs from the ladder's target. With any, the forecast is void."""
        return differing_premises(self.premises, spec)

    def write(self, directory: Path) -> Path:
        atomic.write_json(directory / FILE_NAME, dataclasses.asdict(self))
        return directory / FILE_NAME


def premises_of(spec: Spec) -> dict[str, Any]:
    """Return the values of the keys that decide a run's final loss, apart from the seed."""
    values = {".".join(path): value for path, value in leaves(dataclasses.asdict(spec))}
    prefixes = tuple(f"{key}." for key in _PREMISE_KEYS)
    kept = {key: value for key, value in values.items() if f"{key}.".startswith(prefixes) and key not in _NO_PREMISE}
    # Unset, the decay ends with the run, or one step after it.
    if not spec.optim.decay_steps or spec.optim.decay_steps - spec.train.steps in (0, 1):
        kept["optim.decay_steps"] = None
    return kept | {"data.sets": [[dataset.name, dataset.weight] for dataset in spec.data.sets]}


def differing_premises(premises: dict[str, Any], spec: Spec) -> list[str]:
    return [key for key, value in premises_of(spec).items() if premises.get(key, value) != value]


def default_ladder_dir(run_dir: Path) -> Path:
    return Path(f"{run_dir}.ladder")


def read_forecast(run: Run) -> LossForecast | None:
    """Return the forecast that is stored in the run, or else that of the ladder beside it, or None."""
    for directory in (run.path, default_ladder_dir(run.path)):
        if (directory / FILE_NAME).is_file():
            content = read_json(directory / FILE_NAME, LossForecast, "`staffel forecast` writes it anew.")
            return from_json(LossForecast, content)
    return None
