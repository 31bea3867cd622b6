"""Chooses the health checks for a job's nodes, and judges the results of all nodes together."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from staffel.run.directory import Attempt
from staffel.spec.schema.launch import LaunchSpec
from staffel.supervise.agents.protocol import CheckResult, Fault
from staffel.supervise.diagnosis.verdict import Verdict, short_list

Results = Mapping[str, Mapping[str, CheckResult]]  # By node, then by check.


def wanted_checks(attempt: Attempt, spec: LaunchSpec, data_files: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return the arguments of each check that applies, by its name."""
    readable = [*data_files, spec.container.image]
    checks: dict[str, dict[str, Any]] = {
        "file-systems": {"writable": str(attempt.path), "readable": list(filter(None, readable))}
    }
    if spec.on_slurm and spec.on_gpus and spec.site.node.gpu_vendor == "nvidia":
        checks["gpus"] = {"count": spec.site.node.gpus if spec.site.node.exclusive else spec.job.ranks_per_node}
    adapters = sorted({pin["nic"] for pin in attempt.submission.read("pinning") if pin["nic"]})
    if spec.job.nodes > 1 and spec.on_gpus and spec.site.fabric == "infiniband":
        checks |= {"infiniband": {"adapters": adapters}, "locked-memory": {}}
    return {name: arguments for name, arguments in checks.items() if name not in spec.job.skip_checks}


def judge_checks(results: Results) -> Verdict | None:
    """Return the verdict on failed checks, if any. If most nodes fail, blame the settings, fabric or storage."""
    culprits: dict[str, Fault] = {}
    for check in next(iter(results.values()), ()):
        faults = {node: found[check]["fault"] for node, found in results.items() if "fault" in found[check]}
        if len(faults) > len(results) / 2:
            node, fault = next(iter(faults.items()))
            where = f"{len(faults)} of {len(results)} nodes fail" if len(results) > 1 else "The node fails"
            detail = f"{where} the {check} check. On {node}, {fault['detail']}."
            if len(results) == 1 and fault["cause"] != "storage":
                return Verdict(fault["cause"], f"{detail} {_workaround(check)}", "once", (node,))
            workaround = f" {_workaround(check)}" if fault["cause"] == "config" else ""
            return Verdict(fault["cause"], detail + workaround, fault["retry"])
        culprits = {**faults, **culprits}
    if not culprits:
        return None
    node, fault = next(iter(culprits.items()))
    cause = "hardware" if fault["cause"] == "config" else fault["cause"]
    detail = f"{short_list(list(culprits))} failed the node checks. On {node}, {fault['detail']}."
    return Verdict(cause, detail, "yes", tuple(culprits), proven=True)


def doubts(results: Results) -> dict[str, str]:
    """Return the nodes that can train but should be avoided, each with the reason."""
    marked = {node: doubt for node, found in results.items() if (doubt := found.get("gpus", {}).get("doubt"))}
    return _slow_links(results) | marked


def _slow_links(results: Results) -> dict[str, str]:
    speeds = {node: speed for node, found in results.items() if (speed := found.get("infiniband", {}).get("gigabits"))}
    usual = statistics.median_high(speeds.values()) if speeds else 0
    return {
        node: f"is slow: its InfiniBand ports carry {speed:g} Gbit/s, and the other nodes' {usual:g}"
        for node, speed in speeds.items()
        if speed < usual
    }


def _workaround(check: str) -> str:
    return f"If the check is wrong for this site, set job.skip_checks=[{check}]."
