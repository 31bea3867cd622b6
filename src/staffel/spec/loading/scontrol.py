"""Asks `scontrol` about a cluster that has no profile. No other part of spec loading calls Slurm."""

import functools
import os
import re
import subprocess
from dataclasses import dataclass

from staffel.errors import InputError, NoAnswerError
from staffel.spec.notation import SLURM_TIME, expand_hosts
from staffel.system.reuse import reusable

_TIMEOUT_SECONDS = 20
# As in `gpu:4`, `gpu:a100:4(S:0-1)` and `gpu:a100:no_consume:4`.
_GPU_GRES = re.compile(r"(?:^|,)gpu(?::(?!no_consume:)([^:,(]+))?(?::no_consume)?:(\d+)(?=[,(]|$)")


@dataclass(frozen=True)
class SlurmPartition:
    """A Slurm partition's limits, and the hardware of its first node with GPUs, or else of its first node."""

    name: str
    is_default: bool
    max_nodes: int
    max_time: str | None
    cores: int
    gpus: int
    gpu_model: str | None
    memory_gib: int | None = None


@functools.cache
def list_partitions() -> list[SlurmPartition]:
    """Return the partitions that are up. Slurm is asked once, since a large cluster lists thousands of nodes."""
    nodes = {node["NodeName"]: node for node in _show("nodes", "NodeName")}
    partitions = []
    for partition in _show("partitions", "PartitionName"):
        names = expand_hosts(partition["Nodes"]) if partition["Nodes"] not in ("", "(null)") else []
        members = [nodes[name] for name in names if name in nodes]
        if members and partition["State"] == "UP":
            partitions.append(_describe_partition(partition, members))
    return partitions


def choose_partition(partitions: list[SlurmPartition], name: str | None) -> SlurmPartition:
    """Return the named partition. Without a name, prefer one with GPUs, then the default, then the largest."""
    matching = [partition for partition in partitions if name in (None, partition.name)]
    if not matching:
        names = ", ".join(partition.name for partition in partitions)
        raise InputError(f"Slurm has no partition {name or 'that is up'}. It has: {names}.")
    return max(matching, key=lambda match: (match.gpus > 0, match.is_default, match.gpus * match.max_nodes))


def cluster_name() -> str:
    if match := re.search(r"^ClusterName\s*=\s*(\S+)", _scontrol("config"), re.MULTILINE):
        return match[1].lower()
    raise NoAnswerError("`scontrol show config` names no cluster.")


def switch_sizes() -> list[int]:
    """Return the number of nodes on each leaf switch."""
    try:
        switches = _show("topology", "SwitchName")
    except NoAnswerError:
        return []
    return [len(expand_hosts(switch["Nodes"])) for switch in switches if switch["Level"] == "0" and "Nodes" in switch]


def _describe_partition(partition: dict[str, str], members: list[dict[str, str]]) -> SlurmPartition:
    node = next((member for member in members if _GPU_GRES.search(member["Gres"])), members[0])
    gpus = _GPU_GRES.findall(node["Gres"])
    max_nodes = partition["MaxNodes"]
    return SlurmPartition(
        name=partition["PartitionName"],
        is_default=partition["Default"] == "YES",
        max_nodes=min(len(members), int(max_nodes)) if max_nodes.isdecimal() else len(members),
        max_time=partition["MaxTime"] if re.fullmatch(SLURM_TIME, partition["MaxTime"]) else None,
        cores=_usable_cpus(node) // _cpus_per_core(node),
        gpus=sum(int(count) for _, count in gpus),
        gpu_model=gpus[0][0] or None if gpus else None,
        memory_gib=_job_memory_gib(partition, node),
    )


def _job_memory_gib(partition: dict[str, str], node: dict[str, str]) -> int | None:
    """Return the host memory that a job on the whole node may use, or None if Slurm does not manage memory."""
    limits_mib = [int(node.get("RealMemory", 0)) - int(node.get("MemSpecLimit", 0))]
    for field, count in (("MaxMemPerNode", 1), ("MaxMemPerCPU", _usable_cpus(node))):
        if (limit := partition.get(field, "UNLIMITED")).isdecimal() and int(limit):
            limits_mib.append(int(limit) * count)
    # A node whose memory is not configured has RealMemory=1.
    return min(limits_mib) // 1024 or None


def _usable_cpus(node: dict[str, str]) -> int:
    return int(node.get("CPUEfctv", node["CPUTot"]))


def _cpus_per_core(node: dict[str, str]) -> int:
    """Return how many of Slurm's CPUs make a core, since a site may count threads as CPUs."""
    return max(1, int(node["CPUTot"]) // (int(node["Sockets"]) * int(node["CoresPerSocket"])))


def _show(what: str, first_field: str) -> list[dict[str, str]]:
    """Return the fields of each record that `scontrol show` prints."""
    # Free text, such as a node's Reason, may span lines and look like fields. It comes last, so the first match wins.
    lines = (line for line in _scontrol(what).split("\n") if line.startswith(f"{first_field}="))
    return [dict(reversed(re.findall(r"(\w+)=(\S*)", line))) for line in lines]


@reusable
def _scontrol(what: str) -> str:
    command = ["scontrol", "--oneliner", "show", what]
    # SLURM_TOPO_LEN would cut the topology's lines short.
    variables = {name: value for name, value in os.environ.items() if name != "SLURM_TOPO_LEN"}
    try:
        answer = subprocess.run(command, capture_output=True, errors="replace", env=variables, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        raise NoAnswerError("scontrol is missing, or does not answer. Try on the cluster's login node.") from None
    if answer.returncode:
        raise NoAnswerError(f"scontrol fails: {' '.join(answer.stderr.split()[-20:])}")
    return answer.stdout
