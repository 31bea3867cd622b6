"""Derives a node's pinning from its topology: each GPU gets the cores and the adapter that are nearest to it."""

import os
from collections import Counter
from dataclasses import dataclass

from staffel.cluster.sites.topology import Device, Domain, Topology


@dataclass(frozen=True)
class Share:
    cores: list[int]
    numa: list[int]
    nic: str | None = None


def derive_shares(topology: Topology, ranks: int, *, on_gpus: bool) -> list[Share]:
    """One for each local rank, whose GPU is the one at that place in PCI order."""
    gpus = topology.gpus[:ranks] if on_gpus and len(topology.gpus) >= ranks else []
    cores = _near_gpus(topology, gpus) or _split(topology.cores, ranks)
    nics = _nearest_adapters(topology, gpus) if gpus and topology.adapters else [None] * ranks
    return [
        Share(own, [each.number for each in topology.domains if each.has_memory and {*each.cores} & {*own}], nic)
        for own, nic in zip(cores, nics, strict=True)
    ]


def _near_gpus(topology: Topology, gpus: list[Device]) -> list[list[int]]:
    """Empty where the GPUs' domains are unknown, or have too few cores."""
    domains = {each.number: each for each in topology.domains}
    if not gpus or any(gpu.numa not in domains for gpu in gpus):
        return []
    residents = Counter(gpu.numa for gpu in gpus)
    pools = {number: list(domains[number].cores) for number in sorted(residents)}
    # A domain without a GPU goes to the nearest that has one, and among equals to the poorest.
    for orphan in (each for each in topology.domains if each.number not in pools):
        costs = {it: (_distance(topology, orphan, it), len(pools[it]) / residents[it]) for it in pools}
        pools[min(costs, key=costs.__getitem__)] += orphan.cores
    if any(len(pools[number]) < count for number, count in residents.items()):
        return []
    parts = {number: iter(_split(sorted(pools[number]), count)) for number, count in residents.items()}
    return [next(parts[gpu.numa]) for gpu in gpus]


def _nearest_adapters(topology: Topology, gpus: list[Device]) -> list[str | None]:
    """By the PCI bridges that they share, then by NUMA distance, and among equals the least used."""
    domains, used = {each.number: each for each in topology.domains}, Counter[str]()
    # A slower port is for storage or management.
    fastest = max(each.gigabits for each in topology.adapters)
    chosen: list[str | None] = []
    for gpu in gpus:
        costs = {
            each.name: (
                -len(os.path.commonpath([gpu.path, each.path])),
                _distance(topology, domains[gpu.numa], each.numa) if gpu.numa in domains else 0,
                used[each.name],
            )
            for each in topology.adapters
            if each.gigabits == fastest
        }
        chosen.append(name := min(costs, key=costs.__getitem__))
        used[name] += 1
    return chosen


def _distance(topology: Topology, origin: Domain, number: int) -> int:
    return dict(zip((each.number for each in topology.domains), origin.distances, strict=False)).get(number, 255)


def _split(cores: list[int], parts: int) -> list[list[int]]:
    return [cores[len(cores) * part // parts : len(cores) * (part + 1) // parts] or cores for part in range(parts)]
