"""How long a save takes, and how much room."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from staffel.plan.parameters import stage_trained_parameters, trained_parameters
from staffel.spec.schema import Spec

# Weights, their fp32 copy, and Adam's two moments.
_BYTES_A_PARAMETER = 14
# Low on purpose: they count only until a save has been measured.
_NODE_BYTES_PER_SECOND = 250e6
_MOST_BYTES_PER_SECOND = 2e9
_PORTABLE_SLOWDOWN = 5
# Assumed: what agreeing on a save takes for each doubling of the ranks, and how fast each copies its share to the host.
_AGREEMENT_SECONDS, _COPY_BYTES_PER_SECOND = 0.5, 2e9


@dataclass(frozen=True)
class Room:
    checkpoint_gb: float
    disk_gb: float  # At the run's end: all that stay, and one being written.
    fast_host_gib: float  # On a node.
    portable_host_gib: float


def expected_save_seconds(spec: Spec, saves: Sequence[dict[str, Any]], form: str) -> float:
    """The slowest of the last `saved` events of this form, or else a cautious guess."""
    if measured := [save["seconds"] for save in saves if save["form"] == form]:
        return max(measured[-3:])
    if form == "portable":
        return _PORTABLE_SLOWDOWN * expected_save_seconds(spec, saves, "fast")
    rate = min(_NODE_BYTES_PER_SECOND * spec.job.nodes, _MOST_BYTES_PER_SECOND)
    return 1 + _BYTES_A_PARAMETER * trained_parameters(spec) / rate


def expected_blocked_seconds(spec: Spec) -> float:
    """How long a fast save holds up the training."""
    return _AGREEMENT_SECONDS * spec.ranks.bit_length() + _checkpoint_bytes(spec) / spec.ranks / _COPY_BYTES_PER_SECOND


def room_for_saves(spec: Spec) -> Room:
    size, checkpoint = _checkpoint_bytes(spec), spec.checkpoint
    # The newest portable one stays too, and is one of the permanent ones where there are any.
    lasting = max(1, spec.train.steps // checkpoint.keep_every if checkpoint.keep_every else 0)
    copies = size / spec.job.nodes
    # For a portable save, every rank gathers the whole optimizer state of its part of the model.
    gathered = 12 * max(stage_trained_parameters(spec)) * spec.job.ranks_per_node
    disk = (checkpoint.keep_last + lasting + 1) * size
    return Room(size / 1e9, disk / 1e9, copies / 2**30, (copies + gathered) / 2**30)


def _checkpoint_bytes(spec: Spec) -> int:
    wider = 2 if spec.train.precision == "fp32" else 0
    return (_BYTES_A_PARAMETER + wider) * trained_parameters(spec)
