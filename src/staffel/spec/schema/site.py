"""The keys of a site profile: one cluster's facts."""

import functools
import os
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal

from staffel.spec.schema import keys
from staffel.spec.schema.keys import FREE, IGNORED, REQUIRED, Duration, IndexList, PathText, section

# A fact about a cluster never decides what a run trains.
key = functools.partial(keys.key, on_change=FREE)


@dataclass
class Detect:
    cluster_name: str | None = key(None, "Matches Slurm's `ClusterName`.")
    variables: dict[str, str] = key({}, "Matches where these variables have these values.")
    host: str | None = key(None, "Matches host names of this shape, with or without their domain: `login*.alpha.*`.")


@dataclass
class Slot:
    """The hardware that belongs together for one rank."""

    cores: IndexList = key(REQUIRED, "The rank's CPUs, as the kernel numbers them: `12-23`.")
    numa: IndexList | None = key(None, "The NUMA domains that its memory comes from.")
    gpu: int | None = key(None, "Its GPU, in PCI order. Unset: the local rank.", least=0)
    nic: str | None = key(None, "Its InfiniBand adapter.")


@dataclass
class Node:
    cores: int = key(REQUIRED, "Physical cores that jobs may use.", least=1, most=65536)
    gpus: int = key(0, "GPUs a node. With 0, the ranks train on the CPU.", least=0, most=256)
    gpu_model: str | None = key(None, "The GPU's name, as in `configs/gpus.yaml`, in any letter case.")
    gpu_vendor: Literal["nvidia", "amd"] = key("nvidia", "Decides which driver a container is given.")
    driver: int | None = key(
        None, "The NVIDIA driver's branch, as 535. `submit` checks torch against it.", on_change=IGNORED, least=1
    )
    exclusive: bool = key(True, "Whether jobs take whole nodes. On a shared node, Slurm picks the cores.")
    pinning: list[Slot] = key([], "One entry for each local rank. Unset: each node derives its own.")
    # Only the checks before the queue read this and `driver`, so a profile that learns them does not change a run.
    memory_gib: float | None = key(None, "The host memory that a job may use.", on_change=IGNORED, above=0)
    disk: str | None = key(None, "A directory on the node's own disk. It may use `${node:NAME}`. Unset: its TMPDIR.")
    disk_gb: float | None = key(None, "How much a job may put there.", least=0)


@dataclass
class CpuJobs:
    """Jobs without GPUs, which tokenise and copy."""

    partition: str | None = key(None, "Their partition. Unset: `job.partition`, unless its nodes have GPUs.")
    cores: int = key(8, "Cores for each.", least=1)
    time: Duration = key("04:00:00", "Their time limit. One that reaches it is queued again, and goes on.")
    sbatch: dict[str, str] = key({}, "Other sbatch options, such as `mem`, or another `account` than the run's.")


@dataclass
class Limits:
    min_nodes: int = key(1, "The fewest nodes that a job may have.", least=1)
    max_nodes: int | None = key(None, "The most nodes that a job may have.", least=1)
    max_time: Duration | None = key(None, "The longest time limit.")


@dataclass
class Partition(Limits):
    qos: dict[str, Limits] = key(
        {}, "Limits by QOS, the default first. Without `job.qos`, the first that fits is taken."
    )


@dataclass
class FileSystem:
    path: str = key(REQUIRED, "Where it is mounted. `*` stands for any part of a name.")
    purge_days: int | None = key(None, "Files older than this are deleted.", least=1)
    on_nodes: bool = key(True, "Whether compute nodes see it.")
    note: str = key("", "Shown with a warning about it.")


@dataclass
class Network:
    fabric: Literal["infiniband", "slingshot", "ethernet"] | None = key(
        None, "On the first two, a fall-back to TCP is an error. Unset: infiniband if the pinning names adapters."
    )
    gigabits: float | None = key(None, "What a node's adapters carry together, in Gbit/s.", above=0)
    switch_nodes: int | None = key(None, "Nodes in a cell or switch group. Jobs ask for few groups.", least=1)
    interface: str | None = key(None, "The one interface for NCCL's start-up and for Gloo. Not a pattern.")
    host_suffix: str = key("", "Added to the first node's name to give the rendezvous address.")
    silence: Duration = key("00:00:45", "A node that is silent this long is dead. Make it outlast a link's flap.")


@dataclass
class Variable:
    SHORTHAND = "value"

    value: str = key(REQUIRED, "The variable's value.")
    why: str = key("", "The reason, which the job script shows.")


@dataclass
class Site:
    SHORTHAND = "profile"

    profile: str = key(
        "", "A bundled site's name, or a path. `site: NAME` is short for this. Unset: detected.", on_change=IGNORED
    )
    name: str = key("", "The site's name in the personal settings. Unset: the profile's file name.")
    source: str = key("", "Where the facts come from.", on_change=IGNORED)
    has_run: bool = key(False, "Whether Staffel has run on the real machine.")
    scheduler: Literal["slurm", "local"] = key("slurm", "local starts the ranks as child processes.")
    detect: Detect = section(Detect)
    scratch: PathText | None = key(None, "Where runs go by default. Unset: the current directory.", on_change=IGNORED)
    needs_account: bool = key(False, "Whether a job is refused without `job.account`.")
    needs_image: bool = key(False, "Whether a job is refused without `container.image` or `job.python`.")
    needs_scratch: bool = key(False, "Whether a job is refused without `site.scratch` or `run_dir`.")
    nodes_can_submit: bool = key(True, "Whether compute nodes may call sbatch. If not, raise `job.successors`.")
    node_failure_kills_job: bool = key(
        False, "Whether a node's death kills its whole job despite `--no-kill`, so that no spare can replace it."
    )
    nodes_have_internet: bool | None = key(None, "If false, jobs leave W&B to `staffel sync`. Unset: they try.")
    failures_per_1000_node_days: float = key(6.5, "For the plan. The default is Meta's (arXiv 2410.21680).", least=0)
    usd_per_gpu_hour: float | None = key(None, "For the plan. Unset: the GPU's rough market price.", least=0)
    speed: float = key(1.0, "Measured speed over the plan's. `staffel plan --calibrate` sets it.", above=0)
    node: Node = section(Node)
    cpu_jobs: CpuJobs = section(CpuJobs)
    partitions: dict[str, Partition] = key({}, "Limits, by partition.")
    file_systems: dict[str, FileSystem] = key({}, "Shared file systems, by name.")
    network: Network = section(Network)
    env: dict[str, Variable] = key({}, "Variables for every job.")

    @property
    def fabric(self) -> str | None:
        return self.network.fabric or ("infiniband" if any(slot.nic for slot in self.node.pinning) else None)

    def file_system(self, path: str | PurePath) -> FileSystem | None:
        """The innermost mount counts."""
        real, known = PurePath(os.path.realpath(path)), self.file_systems.values()
        return next((it for each in (real, *real.parents) for it in known if it.path and each.match(it.path)), None)

    def hides(self, path: str | PurePath) -> bool:
        """Whether only login nodes see it."""
        return bool((system := self.file_system(path)) and not system.on_nodes)
