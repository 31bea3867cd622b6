"""The step is 1.15 times as fast as transformers' Llama with SDPA, torch.compile and fused AdamW."""

import importlib.util
from collections.abc import Iterator

from gpu.checks import Result
from gpu.machine import Machine

# The baseline also holds all of a micro-batch's logits, and autocast's copies of the weights.
_MEMORY_SHARE = 0.7


def check(machine: Machine) -> Iterator[Result]:
    assert importlib.util.find_spec("transformers"), "This check needs the package transformers."
    yield machine.compare("transformers-compiled", machine.teuken(_MEMORY_SHARE), target=1.15)
