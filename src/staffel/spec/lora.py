"""The keys of low-rank adaptation."""

from dataclasses import dataclass

from staffel.spec.kinds import key


@dataclass
class Lora:
    rank: int | None = key(None, "Train only adapters of this rank. Unset: all weights train.", least=1)
