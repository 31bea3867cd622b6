"""A rank's device, its process groups, and the few things that all ranks must agree on."""

import math
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from staffel.run.directory import Attempt
from staffel.run.heartbeat import Heartbeat
from staffel.spec.notation import parse_seconds
from staffel.spec.schema.trainer import Spec
from staffel.train.patches import megatron_core
from staffel.train.run_files import RunFiles
from staffel.train.startup.gpu import claim_gpu
from staffel.train.startup.process_setup import keep_freed_memory

T = TypeVar("T")
_LONGEST_WAIT_SECONDS = 7 * 86400


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    @property
    def leads(self) -> bool:
        """Rank 0 speaks for the run."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def gather_numbers(self, value: float) -> list[float]:
        """Cheap enough for the loop: no pickles, and one collective."""
        values = torch.zeros(self.size, dtype=torch.float64, device=self.device)
        values[self.rank] = value
        dist.all_reduce(values)
        return values.tolist()

    def from_leader(self, value: T | None) -> T:
        box: list[Any] = [value]
        dist.broadcast_object_list(box, src=0)
        return box[0]

    def anyone(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank raised it."""
        votes = torch.tensor(flags, dtype=torch.int32).to(self.device, non_blocking=True)
        dist.all_reduce(votes, dist.ReduceOp.MAX)
        return [bool(vote) for vote in votes.tolist()]

    def barrier(self) -> None:
        self.anyone(False)


@dataclass(frozen=True)
class RankContext:
    """What all parts of a connected rank share."""

    attempt: Attempt
    spec: Spec
    world: World
    beacon: Heartbeat

    @cached_property
    def files(self) -> RunFiles | None:
        """Rank 0's thread for the run directory, which starts at its first use. The other ranks have none."""
        return RunFiles(self.attempt) if self.world.leads else None


def join(spec: Spec) -> World:
    """Meet the other ranks, at the rendezvous that the environment names."""
    device = claim_gpu(spec) if spec.on_gpus else torch.device("cpu")
    if not spec.on_gpus:
        megatron_core.run_without_gpu(device)
        keep_freed_memory()
    dist.init_process_group("nccl" if spec.on_gpus else "gloo", timeout=_patience(spec))
    form_groups(spec)
    return World(dist.get_rank(), dist.get_world_size(), device)


def form_groups(spec: Spec) -> None:
    parallel = spec.parallel
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=parallel.tensor,
        pipeline_model_parallel_size=parallel.pipeline,
        virtual_pipeline_model_parallel_size=parallel.virtual_pipeline if parallel.virtual_pipeline > 1 else None,
        context_parallel_size=parallel.context,
        distributed_timeout_minutes=math.ceil(_patience(spec).total_seconds() / 60),
        create_gloo_process_groups=False,
    )


def _patience(spec: Spec) -> timedelta:
    return timedelta(seconds=min(parse_seconds(spec.job.collective_timeout), _LONGEST_WAIT_SECONDS))
