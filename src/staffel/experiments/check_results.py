"""What a `staffel check` job found, read from its run directory."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from staffel.plan.network import TCP_REMEDY, needs_fast_network
from staffel.report.submission_status import query_status
from staffel.run.directory import Attempt, Submission

Event = dict[str, Any]
# Of the adapters' rated speed. A healthy all-reduce of the probe's size should be well above it.
_LEAST_BANDWIDTH_SHARE = 0.2
# The largest relative gap in the loss, by precision. The gradient's norm may differ ten times as much.
_KERNEL_GAPS = {"fp32": 1e-3, "bf16": 1e-2, "fp16": 1e-2, "fp8": 5e-2}
# Where the same kernels need not give the same bits.
_REPLAY_GAP = 2e-3


@dataclass(frozen=True)
class Row:
    name: str
    result: Literal["pass", "fail", "skipped"]
    detail: str
    remedy: str = ""


def checkup(submission: Submission) -> list[Row]:
    """The job's own failure goes to the first part that it did not reach, unless an earlier one explains it."""
    found, now = _Findings(submission), query_status(submission)
    parts: dict[str, Callable[[], Row | None]] = {
        "pinning": found.pinning,
        "software": found.software,
        "network": found.network,
        "bandwidth": found.bandwidth,
        "steps": found.steps,
        "save": found.save,
        "resume": found.resume,
        "kernels": found.kernels,
    }
    rows = {name: part() for name, part in parts.items()}
    # The ranks report their cores before their versions, but it is the software that keeps them from starting.
    order = ["software", *(name for name in parts if name != "software")]
    is_explained = bool(rows["network"] and rows["network"].result == "fail")
    table = [found.full_job()]
    for name in order:
        if not (row := rows[name]) and not is_explained:
            row = Row(name, "fail", now.detail or f"The job has {now.state}.", "`staffel logs` shows more.")
            is_explained = True
        table.append(row or Row(name, "skipped", "It was not reached."))
    return table


class _Findings:
    def __init__(self, submission: Submission) -> None:
        self._submission, self._spec, self._events = submission, submission.spec(), submission.events()
        self._last = {event["event"]: event for event in self._events}
        self._trained = {line["step"]: line for line in submission.run.metrics.read()}

    def full_job(self) -> Row:
        facts = self._submission.read("check")
        if facts["refusal"]:
            return Row("full job", "fail", facts["refusal"], "Change the job's size, time, account or partition.")
        if not self._spec.on_slurm:
            return Row("full job", "pass", "The spec and the data are in order.")
        return Row("full job", "pass", f"Slurm would take the job of {facts['nodes']} nodes.")

    def software(self) -> Row | None:
        if not (found := self._last.get("versions")):
            return None
        return Row("software", "pass", ", ".join(f"{name} {version}" for name, version in found["versions"].items()))

    def pinning(self) -> Row | None:
        if not (found := self._last.get("pinned")):
            return None
        if found["misplaced"]:
            detail = f"{found['misplaced']} ranks are misplaced: {found['example']}."
            return Row("pinning", "fail", detail, "Compare site.node.pinning with `staffel site detect`'s.")
        ranks = Attempt(self._submission, found["attempt"]).ranks()
        users = Counter((rank["host"], core) for rank in ranks for core in rank["cores"])
        if self._spec.on_slurm and max(users.values()) > 1:
            return Row("pinning", "fail", "Ranks share cores.", "Ask the site whether Slurm's task binding is on.")
        return Row("pinning", "pass", f"All {len(ranks)} ranks have the planned cores.")

    def network(self) -> Row | None:
        if not (found := self._last.get("probed")):
            return None
        if self._spec.job.nodes == 1 or "over_tcp" not in found:
            return Row("network", "skipped", "No all-reduce ran between nodes.")
        if not found["over_tcp"]:
            return Row("network", "pass", "The all-reduce went past TCP, over the fast network.")
        if needs_fast_network(self._spec):
            return Row("network", "fail", f"NCCL uses TCP, and not {self._spec.site.fabric}.", TCP_REMEDY)
        why = "The profile asks for no faster network" if self._spec.on_gpus else "CPUs have nothing faster"
        return Row("network", "pass", f"The all-reduce went over TCP. {why}.")

    def bandwidth(self) -> Row | None:
        if not (found := self._last.get("probed")):
            return None
        if (measured := found.get("all_reduce_gb_per_second")) is None:
            return Row("bandwidth", "skipped", "No all-reduce ran.")
        detail = f"An all-reduce on {self._spec.ranks} ranks has a bus bandwidth of {measured:g} GB/s."
        rated = (self._spec.site.network.gigabits or 0) / 8 if needs_fast_network(self._spec) else 0
        if measured < rated * _LEAST_BANDWIDTH_SHARE:
            remedy = "With env.NCCL_DEBUG=INFO, see whether NCCL uses every adapter, and GPUDirect RDMA."
            return Row("bandwidth", "fail", f"{detail} A node's adapters carry {rated:g}.", remedy)
        return Row("bandwidth", "pass", detail)

    def steps(self) -> Row | None:
        if (steps := self._spec.train.steps) not in self._trained:
            return None
        first, last = self._trained[1]["loss"], self._trained[steps]["loss"]
        kernels = self._last["initialised"]["kernels"]
        return Row(
            "steps", "pass", f"{steps} steps on the {kernels} kernels took the loss from {first:.3f} to {last:.3f}."
        )

    def save(self) -> Row | None:
        if "finished" not in self._last:
            return None
        last = self._last["saved"]
        return Row("save", "pass", f"The last save wrote {last['bytes'] / 1e6:,.0f} MB in {last['seconds']:.1f} s.")

    def resume(self) -> Row | None:
        remedy = "Do not start the run: it would not resume as itself. Try the image that `staffel image build` makes."
        replays = [step for event in self._events if event["event"] == "replayed" for step in event["steps"]]
        is_exact = self._spec.train.deterministic or not self._spec.on_gpus
        subject = "After loading two checkpoints in new processes, the losses"
        return self._compare("resume", "replay", replays, 0 if is_exact else _REPLAY_GAP, subject, remedy)

    def kernels(self) -> Row | None:
        if "finished" in self._last and self._last["initialised"]["kernels"] == "torch":
            return Row("kernels", "skipped", "The run uses the torch kernels, so there is nothing to compare.")
        steps, allowed = self._last.get("torch_kernels", {}).get("steps", []), _KERNEL_GAPS[self._spec.train.precision]
        remedy = "Use another image, or train.kernels=torch."
        return self._compare("kernels", "compare_kernels", steps, allowed, "On the torch kernels, the losses", remedy)

    def _compare(
        self, name: str, task: str, steps: Sequence[Event], allowed: float, subject: str, remedy: str
    ) -> Row | None:
        for event in self._events:
            if event["event"] == "rehearsal_failed" and event["task"] == task:
                return Row(name, "fail", event["detail"], remedy)
        if not steps or "ended" not in self._last:
            return None
        loss, norm = (
            max(_gap(each[field], self._trained[each["step"]][field]) for each in steps)
            for field in ("loss", "grad_norm")
        )
        detail = f"{subject} differ by up to {loss:.1e} of their size, and the gradients' norms by {norm:.1e}."
        if loss > allowed or norm > 10 * allowed:
            return Row(name, "fail", detail, remedy)
        return Row(name, "pass", detail if loss or norm else f"{subject} are identical.")


def _gap(one: float | None, other: float | None) -> float:
    """A norm is None where fp16 overflowed."""
    if one is None or other is None or one == other:
        return 0.0
    return abs(one - other) / max(abs(one), abs(other)) if math.isfinite(one - other) else math.inf
