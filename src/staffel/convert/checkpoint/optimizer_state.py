"""Reads any box of the optimizer's state from a checkpoint, whatever layout wrote it."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from staffel.convert.checkpoint.arrays import Array, as_float32
from staffel.convert.checkpoint.torch_dist import TorchDist
from staffel.run.checkpoints.manifest import OPTIMIZER

# megatron's name for the weights' fp32 copy. The other kinds of state are an optimizer's `state_names`.
MASTER = "param"


class OptimizerState(Protocol):
    def read_state(self, kind: str, key: str, layer: int | None, rows: range, columns: range | None) -> Array:
        """Return a box of one kind of state, in fp32. `key` is the weight's, and a vector has no columns."""


@dataclass(frozen=True)
class ReshardableState:
    """Reads megatron's `fully_reshardable` form, in which each kind of state has the shape of its weight."""

    checkpoint: TorchDist

    def read_state(self, kind: str, key: str, layer: int | None, rows: range, columns: range | None) -> Array:
        return as_float32(self.checkpoint.read(state_key(kind, key), layer, rows, columns))


def state_key(kind: str, key: str) -> str:
    return f"{OPTIMIZER}.state.{kind}.{key}"


def is_master_copy(master: Array, weights: Array) -> bool:
    """Return whether `master` holds these weights, but for their rounding to 16 bits."""
    return np.allclose(master.reshape(weights.shape), weights, rtol=2**-7, atol=1e-7)
