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
from staffel.spec.notation import format_indices, parse_indices
from staffel.storage import checksums
from staffel.train.startup.device_checks import check_devices
from staffel.train.world import Rank

_OPTIONAL_PACKAGES = ("transformer-engine", "apex", "flash-attn", "triton", "numpy", "bitsandbytes")
# At the start, each rank checksums this much of the token files whose timestamps changed, and the rest as it reads.
_START_CHECK_BYTES = 1 << 26


def run_startup_checks(rank: Rank, datasets: Sequence[Dataset]) -> None:
    """Check the ranks' pinning, the token files and the devices, and record the software's versions. Collective."""
    _report_ranks(rank)
    if rank.is_leader:
        _report_versions(rank)
    _check_token_files(datasets, rank)
    check_devices(rank)
    if rank.is_leader:
        # Start a background process that checksums large token files. It ends with rank 0.
        checksum_task.start(rank.attempt.submission, datasets)


def _report_ranks(rank: Rank) -> None:
    """Record where each rank runs, and warn if any is not pinned as planned."""
    places: list[dict[str, Any]] = rank.gather(
        {
            "rank": rank.number,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "local_rank": int(os.environ["LOCAL_RANK"]),
            "cores": sorted(os.sched_getaffinity(0)),
            "device": str(rank.device),
            "derived_cores": parse_indices(cores) if (cores := os.environ.get("STAFFEL_CORES")) else None,
        }
    )
    if not rank.is_leader:
        return
    plan = rank.attempt.submission.read("pinning")
    findings = [_misplaced(place, plan[place["local_rank"]], place.pop("derived_cores")) for place in places]
    faults = [fault for fault in findings if fault]
    if "STAFFEL_CORES" in os.environ:
        faults += _short_of_cores(places, sum(pin["core_count"] for pin in plan))
    rank.attempt.write_ranks(places)
    rank.attempt.record(events.Pinned(misplaced=len(faults), example=faults[0] if faults else None))
    if faults:
        rank.attempt.warn(
            f"{len(faults)} of {rank.world_size} ranks are not pinned as planned, and may be slow: {faults[0]}."
        )


def _report_versions(rank: Rank) -> None:
    versions = {"python": platform.python_version(), "torch": torch.__version__}
    versions["megatron-core"] = megatron.core.__version__
    for name in _OPTIONAL_PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    if rank.device.type == "cuda":
        versions["hip" if torch.version.hip else "cuda"] = str(torch.version.hip or torch.version.cuda)
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    software.record_versions(rank.attempt, versions)


def _check_token_files(datasets: Sequence[Dataset], rank: Rank) -> None:
    files = [shard.file for dataset in datasets for shard in dataset.shards]
    for file in rank.share(files):
        if not file.is_unchanged():
            raise StorageError(
                f"{file.prefix}.bin is gone, or has changed since the submit. Restore it, or submit again."
            )
    guards = rank.share(checksum_guards(datasets))
    for error in checksums.find_changed_files(guards, _START_CHECK_BYTES).values():
        raise error


def _short_of_cores(places: list[dict[str, Any]], wanted: int) -> list[str]:
    """Describe each node whose ranks have fewer cores between them than were planned."""
    by_host = defaultdict(set)
    for place in places:
        by_host[place["host"]].update(place["cores"])
    counts = {host: len(cores) for host, cores in by_host.items()}
    return [f"the ranks on {host} have {count} cores, not {wanted}" for host, count in counts.items() if count < wanted]


def _misplaced(place: dict[str, Any], planned: dict[str, Any], derived: list[int] | None) -> str | None:
    """Describe how a rank's cores differ from the plan, or from those that `rank.sh` has derived on its node."""
    cores, count = derived or planned["cores"], planned["core_count"]
    if place["cores"] == cores or (cores is None and len(place["cores"]) >= count):
        return None
    wanted = format_indices(cores) if cores else f"any {count}"
    return f"rank {place['rank']} on {place['host']} has cores {format_indices(place['cores'])}, not {wanted}"
