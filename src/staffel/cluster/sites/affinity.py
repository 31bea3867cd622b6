"""Derives a node's pinning from its topology: each GPU gets the cores and the adapter that are nearest to it."""

import os
from collections import Counter
from dataclasses import dataclass

from staffel.cluster.sites.topology import Device, NumaDomain, Topology


@dataclass(frozen=True)
class RankAffinity:
    cores: list[int]
    numa: list[int]
    nic: str | None = None


def derive_affinities(topology: Topology, ranks: int, *, on_gpus: bool) -> list[RankAffinity]:
    """Return each local rank's cores, memory and adapter. Local rank N has the Nth GPU in PCI order."""
    gpus = topology.gpus[:ranks] if on_gpus and len(topology.gpus) >= ranks else []
    cores = _near_gpus(topology, gpus) or _split(topology.cores, ranks)
    nics = _nearest_adapters(topology, gpus) if gpus and topology.adapters else [None] * ranks
    return [
        RankAffinity(
            own, [domain.number for domain in topology.domains if domain.has_memory and {*domain.cores} & {*own}], nic
        )
        for own, nic in zip(cores, nics, strict=True)
    ]


def _near_gpus(topology: Topology, gpus: list[Device]) -> list[list[int]]:
    """Return each GPU's nearest cores, or an empty list if the GPUs' NUMA domains are unknown or lack cores."""
    domains = {domain.number: domain for domain in topology.domains}
    if not gpus or any(gpu.numa not in domains for gpu in gpus):
        return []
    gpu_counts = Counter(gpu.numa for gpu in gpus)
    pools = {number: list(domains[number].cores) for number in sorted(gpu_counts)}
    # A domain without a GPU gives its cores to the nearest domain with a GPU. In a tie, the fewest cores per GPU win.
    for orphan in (domain for domain in topology.domains if domain.number not in pools):
        costs = {
            number: (_distance(topology, orphan, number), len(pool) / gpu_counts[number])
            for number, pool in pools.items()
        }
        pools[min(costs, key=costs.__getitem__)] += orphan.cores
    if any(len(pools[number]) < count for number, count in gpu_counts.items()):
        return []
    parts = {number: iter(_split(sorted(pools[number]), count)) for number, count in gpu_counts.items()}
    return [next(parts[gpu.numa]) for gpu in gpus]


def _nearest_adapters(topology: Topology, gpus: list[Device]) -> list[str | None]:
    """Return each GPU's adapter, chosen by most shared PCI bridges, then by NUMA distance, then by least use."""
    domains, used = {domain.number: domain for domain in topology.domains}, Counter[str]()
    # A slower port is for storage or management.
    fastest = max(adapter.gigabits for adapter in topology.adapters)
    chosen: list[str | None] = []
    for gpu in gpus:
        costs = {
            adapter.name: (
                -len(os.path.commonpath([gpu.path, adapter.path])),
                _distance(topology, domains[gpu.numa], adapter.numa) if gpu.numa in domains else 0,
                used[adapter.name],
            )
            for adapter in topology.adapters
            if adapter.gigabits == fastest
        }
        chosen.append(name := min(costs, key=costs.__getitem__))
        used[name] += 1
    return chosen


def _distance(topology: Topology, origin: NumaDomain, number: int) -> int:
    return dict(zip((domain.number for domain in topology.domains), origin.distances, strict=False)).get(number, 255)


def _split(cores: list[int], parts: int) -> list[list[int]]:
    return [cores[len(cores) * part // parts : len(cores) * (part + 1) // parts] or cores for part in range(parts)]
