"""Turns the findings in a job's logs into a verdict. Most errors come from victims, so their order decides little."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from staffel.supervise.diagnosis.logs.origins import JobLayout, Origin
from staffel.supervise.diagnosis.logs.reader import DIVERGED, LIKELY_SURVIVED, SURELY_SURVIVED, Finding, LogReader
from staffel.supervise.diagnosis.logs.signatures import Kind, Signature, Signatures
from staffel.supervise.diagnosis.verdict import Verdict

_ON_MOST_HOSTS: dict[str, Any] = {
    "cause": "config",
    "retry": "once",
    "says": "Most hosts report the same fault, so look at the settings, the image or the driver, and not at the nodes.",
}
_TAIL = 20  # An error ends a log if fewer lines than this follow, which allows for its message and a site's epilog.
_EXIT_SIGNATURES = ("task-exit", "exit-not-found")


@dataclass(frozen=True)
class Log:
    """A log's lines, and the host and rank that wrote them where that is known."""

    lines: Iterable[str]
    host: str | None = None
    rank: int | None = None


def judge_logs(logs: Iterable[Log], signatures: Signatures) -> Verdict | None:
    """Return why the attempt that wrote these logs failed, or None if they show no failure."""
    layout = JobLayout()
    findings: list[Finding] = []
    for number, log in enumerate(logs):
        findings += LogReader(number, Origin(log.host, log.rank), signatures, layout).read(log.lines)
    for finding in findings:
        finding.origin = layout.complete(finding.origin)
        finding.named = [layout.complete(other) for other in finding.named]
    findings = _without_shutdown_noise(list(_without_survived(findings)))
    evidence = _Evidence(_without_consequences(findings), layout)
    return next(map(evidence.verdict, evidence.candidates()), None)


def _without_survived(findings: list[Finding]) -> Iterator[Finding]:
    """Drop or demote errors after which training went on or finished, since programs print errors that they catch."""
    # Buffered output is flushed last, so a "finished" line may appear below the error that ended the program.
    ended_badly = {finding.log for finding in findings if _ends_a_process(finding)}
    finishes = {finding.log: finding.line for finding in findings if finding.kind == "finish"}
    for finding in findings:
        finish_line = 0 if finding.log in ended_badly else finishes.get(finding.log, 0)
        # A trainer may run to its last step with a loss that is not finite.
        has_finished = finding.line < finish_line and finding.signature is not DIVERGED
        went_on = has_finished or finding.losses_after >= LIKELY_SURVIVED
        if finding.losses_after >= SURELY_SURVIVED or (went_on and finding.kind in ("echo", "error", "reason")):
            continue
        yield replace(finding, kind="warning") if went_on and finding.kind in ("cause", "traceback") else finding


def _without_shutdown_noise(findings: list[Finding]) -> list[Finding]:
    """Drop what threads and peers print while a finished job shuts down, unless a process then failed."""
    has_finished = any(finding.kind == "finish" and finding.losses_after < LIKELY_SURVIVED for finding in findings)
    findings = [finding for finding in findings if finding.kind != "finish"]
    if not has_finished or any(_ends_a_process(finding) for finding in findings if finding.kind != "warning"):
        return findings

    def is_noise(finding: Finding) -> bool:
        if finding.raised_in == "side":
            # The last checkpoint may be written by a thread.
            return finding.signature.cause not in ("storage", "hardware")
        return finding.raised_in is None and finding.kind in ("echo", "warning", "notice", "error")

    return [finding for finding in findings if not is_noise(finding)]


def _ends_a_process(finding: Finding) -> bool:
    return _is_bad_exit(finding) or (finding.raised_in == "main" and finding.losses_after < LIKELY_SURVIVED)


def _is_bad_exit(finding: Finding) -> bool:
    """Return whether a launcher or Slurm says that a process did not end well."""
    return finding.kind in ("death", "abort", "teardown", "end") or finding.signature.name in _EXIT_SIGNATURES


def _without_consequences(findings: list[Finding]) -> list[Finding]:
    """Drop what only followed from the job's end, from the step's teardown, or from waiting for another rank."""
    ends = _first_lines(finding for finding in findings if finding.kind == "end")
    teardowns = _first_lines(finding for finding in findings if finding.kind == "teardown")
    hangs = _first_lines(finding for finding in findings if finding.signature.cause == "hang")
    victims = {finding.origin.rank for finding in findings if _lost_a_peer(finding)} - {None}
    node_failed = any(finding.kind == "end" and finding.signature.cause == "hardware" for finding in findings)

    def is_consequence(finding: Finding) -> bool:
        # Slurm takes minutes to notice a dead node, so that news comes after its consequences.
        if node_failed and finding.kind != "end":
            return finding.kind != "cause" or (_follows(finding, ends) and not _proves_bad_hardware(finding.signature))
        if finding.kind not in ("death", "traceback", "abort"):
            return finding.kind != "end" and _follows(finding, ends)
        return (
            any(_follows(finding, first_lines) for first_lines in (ends, teardowns, hangs))
            or bool(ends and finding.log not in ends)
            or bool(hangs and finding.kind == "abort")  # torch's watchdog aborts a waiting rank.
            or all(subject.rank in victims for subject in finding.subjects)
        )

    return [finding for finding in findings if not is_consequence(finding)]


def _first_lines(findings: Iterable[Finding]) -> dict[int, int]:
    """Return, for each log, the line number of the first of these findings."""
    return {finding.log: finding.line for finding in sorted(findings, key=lambda finding: -finding.line)}


def _follows(finding: Finding, first_lines: dict[int, int]) -> bool:
    return finding.line > first_lines.get(finding.log, finding.line)


def _lost_a_peer(finding: Finding) -> bool:
    return finding.kind in ("stall", "echo") and finding.signature.role in ("victim", "names")


def _proves_bad_hardware(signature: Signature) -> bool:
    return signature.role in ("culprit", "names") and signature.cause == "hardware"


@dataclass(frozen=True)
class _Evidence:
    findings: list[Finding]
    layout: JobLayout

    def candidates(self) -> Iterator[Finding]:
        """Yield the findings that could explain the failure, from the most telling to the least."""
        yield from self._causes()
        for kind in ("death", "traceback", "abort"):
            yield from _with_hosts_first(self._of_kind(kind))
        mild = self._of_kind("warning", "notice")
        if self._of_kind("stall") or (self._of_kind("echo", "teardown") and not self._of_kind("end")):
            yield from filter(self._stands_out, {finding.signature: finding for finding in mild}.values())
        for kinds in (("stall",), ("end",), ("echo", "teardown")):
            yield from sorted(self._of_kind(*kinds), key=lambda finding: finding.signature.order)
        yield from (error for error in self._of_kind("error") if not error.losses_after and error.lines_after < _TAIL)
        went_on = {finding.signature for finding in mild if not finding.is_last_output}
        yield from (finding for finding in mild if finding.signature not in went_on)

    def verdict(self, finding: Finding) -> Verdict:
        similar = [finding] if finding.kind in ("death", "abort") else self._similar(finding)
        signature = self._adjusted_for_hosts(
            finding.signature, similar if finding.kind == "abort" else self._similar(finding)
        )
        blamed = self._blamed(signature, similar)
        hosts = tuple(sorted({origin.host for origin in blamed if origin.host}))
        ranks = tuple(sorted({origin.rank for origin in blamed if origin.rank is not None}))
        proven = bool(hosts) and _proves_bad_hardware(signature) and finding.kind == "cause"
        if not hosts and signature.cause == "hardware" and signature.role in ("culprit", "suspect"):
            hosts = self._only_host_to_fail()
        detail = f"{signature.says} {_attribution(finding.origin)}: {finding.quote}{self._reason(finding)}"
        return Verdict(signature.cause, detail, signature.retry, hosts, ranks, proven)

    def _reason(self, finding: Finding) -> str:
        """Return a sentence that quotes the reason for a finding which gives none itself, or an empty string."""
        reasons = [other for other in self.findings if finding.signature.name in other.signature.explains]
        best = min(reasons, key=lambda other: (other.signature.order, other.origin != finding.origin), default=None)
        return f" The log also says: {best.quote}" if best and best.quote not in finding.quote else ""

    def _only_host_to_fail(self) -> tuple[str, ...]:
        """Return the only host whose tasks exited before Slurm ended the rest, unless a rank had lost a peer."""
        teardowns = _first_lines(self._of_kind("teardown"))
        early = [finding for finding in self.findings if finding.line < teardowns.get(finding.log, math.inf)]
        hosts = _hosts(filter(_is_bad_exit, early))
        is_clear = len(hosts) == 1 < len(self.layout.hosts) and not any(map(_lost_a_peer, early))
        return tuple(hosts) if is_clear else ()

    def _causes(self) -> list[Finding]:
        """Return the root causes in order: proven hardware faults, each log's first cause, then the rest."""
        causes = self._of_kind("cause")
        definite = [finding for finding in causes if finding.signature.cause != "unknown"]
        first_lines = _first_lines(definite)
        firsts = [finding for finding in definite if finding.line == first_lines[finding.log]]
        proofs = _with_hosts_first(finding for finding in causes if _proves_bad_hardware(finding.signature))
        # A log's first cause explains its later ones. Hardware leads, as a restart elsewhere costs less than giving up.
        return [*proofs, *sorted(firsts, key=lambda finding: finding.signature.cause != "hardware"), *causes]

    def _adjusted_for_hosts(self, signature: Signature, similar: list[Finding]) -> Signature:
        """Return the signature, adjusted if most hosts report it or if only one host does."""
        hosts = _hosts(similar)
        if signature.role != "names" and self.layout.are_most(hosts):
            usual = _ON_MOST_HOSTS if signature.cause == "hardware" and signature.role != "victim" else {}
            role = "victim" if signature.role == "victim" else "neither"
            return replace(signature, **{**usual, "role": role, **signature.everywhere})
        is_alone = len(hosts) == 1 < len(self.layout.hosts) and all(finding.hosts for finding in similar)
        return replace(signature, **signature.alone) if is_alone else signature

    def _blamed(self, signature: Signature, similar: list[Finding]) -> list[Origin]:
        if signature.role in ("culprit", "suspect"):
            return [subject for finding in similar for subject in finding.subjects]
        if signature.role == "names":
            return [other for finding in similar for other in finding.named] or self._accused_peer(similar)
        return self._silent_ranks(similar) if signature.cause == "hang" else []

    def _accused_peer(self, similar: list[Finding]) -> list[Origin]:
        """Return a list with the one peer that all complaints name. It is empty if that host lost a peer itself."""
        peers = {self.layout.at_address(finding.peer) for finding in similar if finding.peer}
        victims = {finding.origin.host for finding in self.findings if _lost_a_peer(finding)}
        return [peer for peer in peers if len(peers) == 1 and peer.host not in victims]

    def _silent_ranks(self, similar: list[Finding]) -> list[Origin]:
        """Return the minority of ranks that the others waited for in vain, if all of them are on one host."""
        waiting = {finding.origin.rank for finding in self.findings if _lost_a_peer(finding)}
        silent = [self.layout.complete(Origin(rank=rank)) for rank in self.layout.ranks - waiting]
        is_clear = all(finding.origin.rank is not None for finding in similar) and len(silent) < len(waiting - {None})
        return silent if is_clear and len({finding.host for finding in silent}) == 1 < len(self.layout.hosts) else []

    def _stands_out(self, mild: Finding) -> bool:
        """Return whether a line that need not be fatal is the best explanation of what the victims report."""
        hosts = _hosts(self._similar(mild))
        if mild.signature.cause == "config" or self.layout.are_most(hosts):
            return False
        if mild.kind == "notice":
            return bool(hosts) and hosts < self.layout.hosts
        return mild.signature.role != "neither" or not self._of_kind("stall")

    def _of_kind(self, *kinds: Kind) -> list[Finding]:
        return sorted((finding for finding in self.findings if finding.kind in kinds), key=attrgetter("log", "line"))

    def _similar(self, finding: Finding) -> list[Finding]:
        if _proves_bad_hardware(finding.signature) and finding.signature.role == "culprit":
            return [other for other in self._of_kind(finding.kind) if other.signature.role == "culprit"]
        return [other for other in self.findings if other.signature is finding.signature]


def _hosts(findings: Iterable[Finding]) -> set[str]:
    return {host for finding in findings for host in finding.hosts}


def _with_hosts_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: not finding.hosts)


def _attribution(origin: Origin) -> str:
    if origin.rank is None:
        return f"The log of {origin.host} says" if origin.host else "The log says"
    return f"Rank {origin.rank} on {origin.host} wrote" if origin.host else f"Rank {origin.rank} wrote"
