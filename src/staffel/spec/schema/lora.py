"""Declares the spec's keys for low-rank adaptation (LoRA)."""

from dataclasses import dataclass
from typing import Literal, get_args

from staffel.spec.schema.keys import FIXED, FREE, TRAINING, key

Target = Literal["q", "k", "v", "o", "gate", "up", "down"]
Base = Literal["16bit", "8bit", "4bit"]
NF4_BLOCK_WEIGHTS = 64  # How many 4-bit weights share one scale.


@dataclass
class Lora:
    rank: int | None = key(None, "Train only LoRA adapters of this rank. Unset: train all weights.", FIXED, least=1)
    # Fixed, because another alpha would rescale all that the adapters have learnt.
    alpha: float | None = key(
        None, "Scales each adapter's output by alpha / rank. Unset: twice the rank.", FIXED, above=0
    )
    dropout: float = key(0.0, "Dropout on each adapter's input.", TRAINING, least=0, below=1)
    targets: list[Target] = key(list(get_args(Target)), "The matrices of each layer that get an adapter.", FIXED)
    base: Base = key("16bit", "The format of the frozen matrices: `train.precision`, int8 or NF4.", TRAINING)
    export: Literal["merged", "adapter"] = key(
        "merged", "What an export holds: a whole model, or a PEFT adapter.", FREE
    )

    def __post_init__(self) -> None:
        self.targets = [target for target in get_args(Target) if target in (self.targets or ())]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 2.0

    @property
    def is_quantised(self) -> bool:
        return bool(self.rank) and self.base != "16bit"
