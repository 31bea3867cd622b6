"""Which keys differ between two specs of a run, and how much each difference matters."""

import dataclasses
from dataclasses import dataclass
from enum import Enum
from typing import Any

from staffel.spec.schema.keys import leaves
from staffel.spec.schema.trainer import STRUCTURAL_MEGATRON_FIELDS, Spec


class Weight(Enum):
    FREE = ""
    TRAINING = "changes the training"
    FIXED = "cannot change"


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any
    weight: Weight

    def __str__(self) -> str:
        old, new = ("unset" if value is None else value for value in (self.old, self.new))
        return f"{self.key}: {old} -> {new}" + (f"  ({self.weight.value})" if self.weight.value else "")


# The first prefix that matches decides. Every other key is free.
_WEIGHTS = {
    "model.dropout": Weight.TRAINING,
    "model.": Weight.FIXED,
    "init_from.": Weight.FIXED,
    "lora.export": Weight.FREE,
    "lora.dropout": Weight.TRAINING,
    "lora.base": Weight.TRAINING,
    # Another alpha would rescale all that the adapters have learnt.
    "lora.": Weight.FIXED,
    # These two decide the windows and their order, so a change would replay data and leak the held-out part.
    "train.seed": Weight.FIXED,
    "validation.split": Weight.FIXED,
    **{f"megatron.{name}": Weight.FIXED for name in STRUCTURAL_MEGATRON_FIELDS},
    "megatron.": Weight.TRAINING,
    "optim.": Weight.TRAINING,
    "train.global_batch": Weight.TRAINING,
    "train.batch_ramp.": Weight.TRAINING,
    "train.precision": Weight.TRAINING,
    "train.document_attention": Weight.TRAINING,
    "train.eod_loss": Weight.TRAINING,
    "train.z_loss": Weight.TRAINING,
    "data.phases": Weight.TRAINING,
}
# These only say where a spec, or its rate, came from.
_NO_DIFFERENCE = {"optim.earlier", "run_dir", "fallback_site", "site.profile", "site.source", "site.scratch"}
# Only the checks before the queue read these, so a profile that learns them does not change a run.
_NO_DIFFERENCE |= {"site.node.memory_gib", "site.node.driver"}


def spec_changes(old: Spec, new: Spec) -> list[Change]:
    before, after = ({".".join(path): value for path, value in leaves(dataclasses.asdict(spec))} for spec in (old, new))
    # The first release stored an unset `share` as null.
    before["share"] = bool(before["share"])
    keys = [key for key in before | after if key not in _NO_DIFFERENCE and before.get(key) != after.get(key)]
    if old.site.name != new.site.name:
        keys = [key for key in keys if key == "site.name" or not key.startswith("site.")]
    weights = {"data.eod": Weight.TRAINING} if old.train.needs_eod and new.train.needs_eod else {}
    return [
        Change(key, _brief(key, before.get(key)), _brief(key, after.get(key)), weights.get(key) or _weight(key))
        for key in keys
    ]


def _weight(key: str) -> Weight:
    return next((weight for prefix, weight in _WEIGHTS.items() if key.startswith(prefix)), Weight.FREE)


def _brief(key: str, value: Any) -> Any:
    if key.endswith(".sets"):
        return (
            "[" + ", ".join(" ".join(str(part) for part in each.values() if part is not None) for each in value) + "]"
        )
    if key == "data.phases":
        return "; ".join(map(_phase, value)) or None
    return value


def _phase(phase: dict[str, Any]) -> str:
    weights = ", ".join(f"{name} {weight:g}" for name, weight in phase["weights"].items())
    return f"{weights} from {phase['from_tokens']:,} tokens"
