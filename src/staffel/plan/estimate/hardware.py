"""Estimates how long a site's hardware takes to multiply, to move memory, and to send."""

import math
import os
from dataclasses import dataclass

from staffel.errors import InputError
from staffel.plan.estimate.gpus import FittedConstants, Gpu, catalogue, find_gpu, fitted
from staffel.spec.findings import join_with_or
from staffel.spec.schema.trainer import Spec

# Assumed: a ring's latency for each rank, within a node and between nodes.
_LINK_HOP_SECONDS, _NETWORK_HOP_SECONDS = 2e-6, 5e-6
# Round figures for one core, which only a calibration makes good.
_CORE_TFLOPS, _CORE_GB_S, _CORE_WATTS = 0.05, 10, 5


@dataclass(frozen=True)
class Machine:
    gpu: Gpu
    ranks_per_node: int
    is_mesh: bool
    network_gb_s: float  # For each rank.
    fitted: FittedConstants

    @property
    def has_multicast(self) -> bool:
        """Whether the GPUs of a node can multicast, which takes an NVSwitch."""
        return self.gpu.multicast and self.ranks_per_node > self.gpu.mesh_gpus

    def matmul_seconds(self, flops: float, precision: str) -> float:
        share = self.gpu.best_matmul * self.fitted.matmul * (self.fitted.fp8 if precision == "fp8" else 1)
        share *= self.fitted.shared_power if self.gpu.shares_power else 1
        return flops / (self.gpu.tflops[precision] * 1e12 * share)

    def memory_seconds(self, size_bytes: float) -> float:
        return size_bytes / (self.gpu.memory_gb_s * 1e9 * self.fitted.memory)

    def gather_seconds(self, whole_bytes: float, ranks: int, stride: int, messages: float = 1) -> float:
        """Return the time of an all-gather or reduce-scatter among every `stride`th rank. An all-reduce is two."""
        if ranks == 1:
            return 0
        inside = min(ranks, max(1, self.ranks_per_node // stride))
        if inside == ranks:
            return (ranks - 1) * (whole_bytes / ranks / self._link_bandwidth(ranks) + messages * _LINK_HOP_SECONDS)
        # NCCL lays one ring through each member's adapter.
        bandwidth = min(inside * self._network_bandwidth(), self._link_bandwidth(inside) if inside > 1 else math.inf)
        latency = self.fitted.start_seconds + (ranks - 1) * _NETWORK_HOP_SECONDS
        return (ranks - 1) * whole_bytes / ranks / bandwidth + messages * latency

    def send_seconds(self, size_bytes: float, span: int) -> float:
        """Return the time in which each rank sends to another, all within blocks of `span` ranks."""
        if span <= self.ranks_per_node:
            return size_bytes / self._link_bandwidth(2) + _LINK_HOP_SECONDS
        return size_bytes / self._network_bandwidth() + _NETWORK_HOP_SECONDS

    def _link_bandwidth(self, ranks: int) -> float:
        share = (ranks - 1) / (self.gpu.mesh_gpus - 1) if self.is_mesh else 1
        return self.gpu.link_gb_s * 1e9 * share * self.fitted.link

    def _network_bandwidth(self) -> float:
        return self.network_gb_s * 1e9 * self.fitted.network


def find_machine(spec: Spec) -> Machine | None:
    """Return the spec's hardware, or None if the site's GPU is unknown or lacks the spec's precision."""
    node, gigabits = spec.site.node, spec.site.network.gigabits
    gpu = find_gpu(node.gpu_model) if spec.on_gpus else _cores(spec)
    if gpu is None or spec.train.precision not in gpu.tflops:
        return None
    share = gigabits / (node.gpus or spec.job.ranks_per_node) if gigabits else gpu.gigabits
    return Machine(gpu, spec.job.ranks_per_node, 0 < node.gpus == gpu.mesh_gpus, share / 8, fitted())


def _cores(spec: Spec) -> Gpu:
    """Describe a rank's share of a node without GPUs as if it were a GPU."""
    node, ranks = spec.site.node, spec.job.ranks_per_node
    cores = node.cores / ranks
    return Gpu(
        name="cpu",
        source="assumed",
        tflops=dict.fromkeys(("fp32", "fp16", "bf16"), cores * _CORE_TFLOPS),
        memory_gib=(node.memory_gib or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30) / ranks,
        memory_gb_s=cores * _CORE_GB_S,
        watts=cores * _CORE_WATTS,
        link_gb_s=2,
        best_matmul=1,
        node_gpus=ranks,
        gigabits=10 / ranks,
        usd_per_hour=0,
    )


def require_machine(spec: Spec) -> Machine:
    """Return the spec's hardware, or raise InputError with the reason why it is unknown."""
    if machine := find_machine(spec):
        return machine
    model = spec.site.node.gpu_model
    if gpu := find_gpu(model):
        choices = join_with_or(reversed(gpu.tflops))
        raise InputError(f"The {gpu.name} has no {spec.train.precision}. Use train.precision={choices}.")
    fault = f"has the GPU {model}, which the plan does not know" if model else "does not name its GPUs"
    raise InputError(f"Site {spec.site.name} {fault}. Name one with --gpu: {join_with_or(catalogue())}.")
