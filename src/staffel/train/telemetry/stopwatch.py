"""Times work on a rank's device without making the host wait for the device."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, TypeVar, get_args

import torch

T = TypeVar("T")
Part = Literal["forward", "gradients", "schedule", "optimizer"]
Marker = Callable[[str], AbstractContextManager[Any]]


def timed(work: Callable[[], T], device: torch.device) -> tuple[T, Callable[[], float]]:
    """Run `work`, and return its result and a function that gives its seconds. Only that function waits for a GPU."""
    if device.type != "cuda":
        started = time.perf_counter()
        result, seconds = work(), time.perf_counter() - started
        return result, lambda: seconds
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    result = work()
    end.record()

    def elapsed_seconds() -> float:
        end.synchronize()
        return start.elapsed_time(end) / 1000

    return result, elapsed_seconds


class StepClock:
    """Times the parts of one step. While a profiler runs, `marker` labels the parts in its trace."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._laps: dict[Part, list[Callable[[], float]]] = defaultdict(list)
        self.marker: Marker = nullcontext

    def reset(self) -> None:
        self._laps.clear()

    def timing(self, part: Part, work: Callable[..., T]) -> Callable[..., T]:
        """Wrap `work` so that its time counts for this part of the step."""

        def timed_work(*arguments: Any, **options: Any) -> T:
            with self.marker(part):
                result, lap = timed(lambda: work(*arguments, **options), self._device)
            self._laps[part].append(lap)
            return result

        return timed_work

    def parts(self) -> dict[str, float]:
        """Return each part's seconds. Backward is the rest of the schedule, with the waits for other stages."""
        forward, gradients, schedule, optimizer = (sum(lap() for lap in self._laps[part]) for part in get_args(Part))
        backward = schedule - forward - gradients
        return {"forward": forward, "backward": backward, "gradients": gradients, "optimizer": optimizer}

    def last_forward_seconds(self) -> float:
        """Return the time of the step's last forward pass. The first would include the wait for the weights."""
        return self._laps["forward"][-1]()
