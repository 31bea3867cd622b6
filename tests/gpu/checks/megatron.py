"""The step is 1.25 times as fast as stock megatron-core with its local layers."""

from collections.abc import Iterator

from gpu.checks import Result
from gpu.machine import Machine

# The baseline also holds all of a micro-batch's logits, and every layer's attention scores.
_MEMORY_SHARE = 0.55


def check(machine: Machine) -> Iterator[Result]:
    yield machine.compare("megatron", machine.teuken(_MEMORY_SHARE), target=1.25)
