"""Finds the ranks that the others waited for, in their stacks and flight records."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from staffel.spec.notation import format_indices
from staffel.supervise.diagnosis.verdict import Verdict, named

Sighting = Mapping[str, Any]  # What `LocalRanks.examine` found of one rank.
# For waits that leave no flight record: the rendezvous, and gloo's sends and receives.
_WAITING_FILES = re.compile(r"torch/distributed/(distributed_c10d|rendezvous)\.py|pipeline_parallel/(p2p_comm|sched)")
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_STATES = {"T": "is stopped by a signal", "D": "is stuck in the kernel, on a disk or a device", None: "has not started"}


def judge_hang(sightings: Sequence[Sighting], hosts: Mapping[int, str], idle_seconds: float, stacks: Path) -> Verdict:
    verdict = _blame(sightings, hosts, idle_seconds)
    return dataclasses.replace(verdict, detail=f"{verdict.detail} The stacks are in {stacks}.")


def _blame(sightings: Sequence[Sighting], hosts: Mapping[int, str], idle_seconds: float) -> Verdict:
    phases = sorted({each["phase"] or "start" for each in sightings})
    detail = f"No rank made progress for {idle_seconds:.0f} seconds (phase: {', '.join(phases)})."
    mute = [each for each in sightings if each["phase"] != "done" and not each["stacks"]]
    elsewhere = [each for each in sightings if each["phase"] != "done" and not _is_waiting(each)]
    culprits = mute or elsewhere or _never_started(sightings)
    if not culprits:
        return Verdict("hang", f"{detail} All wait for each other, as they do when the network fails.")
    if len(culprits) == len(sightings) > 1:
        return Verdict("hang", f"{detail} None waits for another. Rank {culprits[0]['rank']} {_doing(culprits[0])}.")
    ranks = tuple(each["rank"] for each in culprits)
    nodes = tuple(dict.fromkeys(hosts[rank] for rank in ranks))
    which = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {named(ranks)}"
    detail += f" The wait was for {which} on {named(nodes)}. Rank {ranks[0]} {_doing(culprits[0])}."
    return Verdict("hang", detail, "yes", nodes, ranks)


def folded_stacks(sightings: Sequence[Sighting]) -> str:
    """Ranks with the same stacks share one entry, and the rarest comes first. In each, the main thread does."""
    alike: dict[str, list[int]] = defaultdict(list)
    for each in sightings:
        threads = re.sub(r"(?:Current t|T)hread 0x[0-9a-f]+", "Thread", each["stacks"]).strip().split("\n\n")
        stacks = ("\n\n".join(reversed(threads)) or f"It {_doing(each)}.") + "\n"
        waiting = f"Waits in {each['collective']}.\n" if each["collective"] else ""
        alike[waiting + stacks].append(each["rank"])
    entries = sorted(alike.items(), key=lambda entry: len(entry[1]))
    return "\n".join(f"==> rank {format_indices(ranks)} <==\n{text}" for text, ranks in entries)


def _never_started(sightings: Sequence[Sighting]) -> list[Sighting]:
    """A hung GPU's host has queued the collective like any other. Starts are seen with TORCH_NCCL_ENABLE_TIMING."""
    if not any(each["collective"].endswith("(started)") for each in sightings):
        return []
    return [each for each in sightings if each["collective"].endswith("(scheduled)")]


def _is_waiting(sighting: Sighting) -> bool:
    innermost = _main_frame(sighting)
    return bool(sighting["collective"] or (innermost and _WAITING_FILES.search(innermost[1])))


def _main_frame(sighting: Sighting) -> re.Match[str] | None:
    """faulthandler lists the main thread last, and its innermost frame first."""
    return _FRAME.search(sighting["stacks"].rpartition("most recent call first")[2])


def _doing(sighting: Sighting) -> str:
    if frame := _main_frame(sighting):
        return f"is in {frame[3]} ({frame[1]}:{frame[2]})"
    return _STATES.get(sighting["process_state"], "does not answer")
