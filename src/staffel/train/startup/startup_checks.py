"""Checks at the start that the ranks have what the submission planned for: cores, packages and data."""

import importlib.metadata
import os
import platform
import socket
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import megatron.core
import torch

from staffel.data.corpus import checksum_task
from staffel.data.corpus.datasets import Dataset, checksum_guards
from staffel.errors import StorageError
from staffel.run import events, software
from staffel.run.directory import Attempt
from staffel.spec.notation import format_indices, parse_indices
from staffel.storage import checksums
from staffel.train.startup.device_checks import check_devices
from staffel.train.world import RankContext, World

_OPTIONAL_PACKAGES = ("transformer-engine", "apex", "flash-attn", "triton", "numpy", "bitsandbytes")
# Before the first step, each rank checksums this much of the touched token files, and the rest as it reads it.
_START_CHECK_BYTES = 1 << 26


def run_startup_checks(context: RankContext, datasets: Sequence[Dataset]) -> None:
    """Check the ranks' pinning, the token files and the devices, and record the software's versions. Collective."""
    attempt, world = context.attempt, context.world
    _report_ranks(attempt, world)
    if world.is_leader:
        _report_versions(attempt, world)
    _check_token_files(datasets, world)
    check_devices(context)
    if world.is_leader:
        # This process takes the checksums of large token files, and ends with rank 0.
        checksum_task.start(attempt.submission, datasets)


def _report_ranks(attempt: Attempt, world: World) -> None:
    """Record where each rank runs, and warn if any is not pinned as planned."""
    ranks: list[dict[str, Any]] = world.gather(
        {
            "rank": world.rank,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "local_rank": int(os.environ["LOCAL_RANK"]),
            "cores": sorted(os.sched_getaffinity(0)),
            "device": str(world.device),
            "derived_cores": parse_indices(cores) if (cores := os.environ.get("STAFFEL_CORES")) else None,
        }
    )
    if not world.is_leader:
        return
    plan = attempt.submission.read("pinning")
    findings = [_misplaced(rank, plan[rank["local_rank"]], rank.pop("derived_cores")) for rank in ranks]
    faults = [fault for fault in findings if fault]
    if "STAFFEL_CORES" in os.environ:
        faults += _short_of_cores(ranks, sum(pin["core_count"] for pin in plan))
    attempt.write_ranks(ranks)
    attempt.record(events.Pinned(misplaced=len(faults), example=faults[0] if faults else None))
    if faults:
        attempt.warn(f"{len(faults)} of {world.size} ranks are not pinned as planned, and may be slow: {faults[0]}.")


def _report_versions(attempt: Attempt, world: World) -> None:
    versions = {"python": platform.python_version(), "torch": torch.__version__}
    versions["megatron-core"] = megatron.core.__version__
    for name in _OPTIONAL_PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    if world.device.type == "cuda":
        versions["hip" if torch.version.hip else "cuda"] = str(torch.version.hip or torch.version.cuda)
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    software.record_versions(attempt, versions)


def _check_token_files(datasets: Sequence[Dataset], world: World) -> None:
    files = [shard.file for dataset in datasets for shard in dataset.shards]
    for file in files[world.rank :: world.size]:
        if not file.is_unchanged():
            raise StorageError(
                f"{file.prefix}.bin is gone, or has changed since the submit. Restore it, or submit again."
            )
    guards = checksum_guards(datasets)[world.rank :: world.size]
    for error in checksums.find_changed_files(guards, _START_CHECK_BYTES).values():
        raise error


def _short_of_cores(ranks: list[dict[str, Any]], wanted: int) -> list[str]:
    """Describe each node whose ranks have fewer cores between them than were planned."""
    by_host = defaultdict(set)
    for rank in ranks:
        by_host[rank["host"]].update(rank["cores"])
    return [
        f"the ranks on {host} have {len(cores)} cores, not {wanted}"
        for host, cores in by_host.items()
        if len(cores) < wanted
    ]


def _misplaced(rank: dict[str, Any], planned: dict[str, Any], derived: list[int] | None) -> str | None:
    """Describe how a rank's cores differ from the plan, or from those that `rank.sh` has derived on its node."""
    planned = planned | {"cores": derived or planned["cores"]}
    if rank["cores"] == planned["cores"] or (planned["cores"] is None and len(rank["cores"]) >= planned["core_count"]):
        return None
    wanted = format_indices(planned["cores"]) if planned["cores"] else f"any {planned['core_count']}"
    return f"rank {rank['rank']} on {rank['host']} has cores {format_indices(rank['cores'])}, not {wanted}"
