"""Diagnoses failed ranks: by what they and their nodes reported, and only then by their logs."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from staffel.cluster.scheduler.rank_processes import Exit
from staffel.supervise.agents.protocol import RankFailure
from staffel.supervise.diagnosis.logs.judge import Log, judge_logs
from staffel.supervise.diagnosis.logs.signatures import Signatures
from staffel.supervise.diagnosis.verdict import Verdict, short_list

_BEFORE_THE_MODEL = {"start", "checks"}
_BEFORE_THE_SECOND_STEP = {*_BEFORE_THE_MODEL, "load", "first step"}


@dataclass(frozen=True)
class Evidence:
    hosts: Mapping[int, str]  # By rank.
    failures: Sequence[RankFailure]  # What the ranks said themselves.
    exits: Sequence[Exit]
    vanished: Sequence[int]  # Ranks that ended without a report.
    logs: Callable[[], Iterable[Log]]
    has_fitted: bool = False  # Whether this submission has saved at this size or less, so its model fits in memory.


def judge_silence(silent: Sequence[str], nodes: int) -> Verdict:
    """Return a verdict that blames the silent nodes, or the network if they are more than half of all nodes."""
    if len(silent) > nodes / 2:
        return Verdict("network", f"{len(silent)} of {nodes} nodes do not answer, so none of them is blamed.")
    detail = f"Node {short_list(silent)} died, or is cut off."
    return Verdict("hardware", detail, "yes", tuple(silent), proven=True)


def judge_failure(evidence: Evidence, signatures: Signatures) -> Verdict:
    failures = sorted(evidence.failures, key=lambda failure: failure["time"])
    if explained := [failure for failure in failures if failure["cause"] != "unknown"]:
        return _as_reported(explained, evidence.hosts)
    # The ranks' own reports come first, since a shared file system may not show the logs' ends yet.
    words = [Log([failure["detail"]], evidence.hosts[failure["rank"]], failure["rank"]) for failure in failures]
    logged = judge_logs([*words, *evidence.logs()], signatures)
    logged = _among_our_nodes(logged, evidence.hosts) if logged else None
    if logged and logged.cause == "memory" and (early := _full_too_early(evidence)):
        return early
    if (death := _first_death(evidence)) and not (logged and _explains(logged, death)):
        host = evidence.hosts[death.rank]
        return Verdict("unknown", f"Rank {death.rank} on {host} {death.how}.", "yes", (host,), (death.rank,))
    if logged:
        return logged
    if failures:
        return Verdict("unknown", f"Rank {failures[0]['rank']}: {failures[0]['detail']}", ranks=(failures[0]["rank"],))
    ending = f"Rank {evidence.exits[0].rank} {evidence.exits[0].how}" if evidence.exits else "The ranks ended"
    return Verdict("unknown", f"{ending} without training.")


def _as_reported(failures: Sequence[RankFailure], hosts: Mapping[int, str]) -> Verdict:
    first = failures[0]
    ranks = tuple(failure["rank"] for failure in failures if failure["cause"] == first["cause"])
    nodes = tuple(dict.fromkeys(hosts[rank] for rank in ranks))
    is_local = first["cause"] in ("hardware", "storage") and first["retry"] != "no"
    # If most nodes report the fault, no node is blamed.
    culprits = nodes if is_local and len(nodes) <= max(1, len(set(hosts.values())) / 2) else ()
    detail = f"Rank {first['rank']} on {nodes[0]}: {first['detail']}"
    return Verdict(
        first["cause"], detail, first["retry"], culprits, ranks[:1], first["cause"] == "hardware" and bool(culprits)
    )


def _full_too_early(evidence: Evidence) -> Verdict | None:
    """Blame a GPU that fills up before the model is built, or with a model known to fit: it is broken or in use."""
    hosts, phases = evidence.hosts, _BEFORE_THE_SECOND_STEP if evidence.has_fitted else _BEFORE_THE_MODEL
    full = [
        failure for failure in evidence.failures if "out of memory" in failure["detail"] and failure["phase"] in phases
    ]
    if not full:
        return None
    rank = full[0]["rank"]
    when = "with a model that has fitted before" if evidence.has_fitted else "before the model was built"
    detail = f"Rank {rank} on {hosts[rank]} ran out of memory {when}: {full[0]['detail'][:200]}"
    return Verdict("memory", detail, "once", tuple(dict.fromkeys(hosts[failure["rank"]] for failure in full)), (rank,))


def _explains(logged: Verdict, death: Exit) -> bool:
    """Return whether the logs explain a rank's death. They may show only harmless lines, or its victims' errors."""
    # An abort is how torch ends a rank whose collective or kernel has failed.
    is_its_own_doing = not death.by_signal or "Abort" in death.how
    return logged.cause != "unknown" and bool(is_its_own_doing or logged.culprits or logged.cause == "memory")


def _first_death(evidence: Evidence) -> Exit | None:
    """Return the first rank that died without a report. Ranks that could still report were only its victims."""
    reported = {failure["rank"] for failure in evidence.failures}
    deaths = [ended for ended in evidence.exits if ended.by_signal or ended.rank in evidence.vanished]
    deaths += [Exit(rank, "ended without a word", True) for rank in evidence.vanished]
    return next((death for death in deaths if death.rank not in reported and death.rank in evidence.hosts), None)


def _among_our_nodes(verdict: Verdict, hosts: Mapping[int, str]) -> Verdict:
    """Return the verdict with Slurm's names for its culprits. The host names in logs may be longer."""
    nodes = {host.partition(".")[0]: host for host in hosts.values()}
    culprits = [nodes.get(host.partition(".")[0]) for host in verdict.culprits]
    known = tuple(dict.fromkeys(filter(None, culprits)))
    return dataclasses.replace(verdict, culprits=known, proven=verdict.proven and bool(known))
