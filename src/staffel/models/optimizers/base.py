"""Describes an optimizer to the plan, the checkpoints and the trainer."""

from collections.abc import Callable
from dataclasses import dataclass

from staffel.models.architecture import Weight


@dataclass(frozen=True)
class Optimizer:
    name: str  # The value of `optim.name`.
    # The tensors that it keeps for each weight, in fp32 and in the weight's shape. They start at 0.
    state_names: tuple[str, ...]
    # "module:function", which only the ranks import. `staffel.train.optimizers.distributed` says how it is called.
    builder: str
    # Which weights it updates. The others are left to the default optimizer. None: all of them.
    takes: Callable[[Weight], bool] | None = None

    @property
    def state_bytes(self) -> int:
        """The bytes of its state for each parameter, without the fp32 master weights."""
        return 4 * len(self.state_names)
