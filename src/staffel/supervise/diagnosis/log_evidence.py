"""Why a job failed, from the text of its logs alone. Most error lines come from victims, so order decides little."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from staffel.supervise.diagnosis.logs.origins import Origin, Roster
from staffel.supervise.diagnosis.logs.reader import DIVERGED, SEEMS_SURVIVED, SURELY_SURVIVED, Finding, Reader
from staffel.supervise.diagnosis.signatures import Kind, Signature, Signatures
from staffel.supervise.diagnosis.verdict import Verdict

_NOT_THE_NODES: dict[str, Any] = {
    "cause": "config",
    "retry": "once",
    "says": "Most hosts report the same fault, so look at the settings, the image or the driver, and not at the nodes.",
}
_LAST_LINES = 20  # Room for the rest of an error's message, and for a site's epilog.
_EXITS = ("task-exit", "exit-not-found")


@dataclass(frozen=True)
class Log:
    lines: Iterable[str]
    host: str | None = None  # Whose log it is, where that is known.
    rank: int | None = None


def judge_logs(logs: Iterable[Log], signatures: Signatures) -> Verdict | None:
    """None if nothing in the logs tells of a failure. They must all be from one attempt."""
    roster = Roster()
    findings: list[Finding] = []
    for number, log in enumerate(logs):
        findings += Reader(number, Origin(log.host, log.rank), signatures, roster).read(log.lines)
    for finding in findings:
        finding.origin = roster.complete(finding.origin)
        finding.named = [roster.complete(other) for other in finding.named]
    findings = _without_shutdown_noise(list(_not_survived(findings)))
    case = _Case(_unexplained(findings), roster)
    return next(map(case.verdict, case.candidates()), None)


def _not_survived(findings: list[Finding]) -> Iterator[Finding]:
    """Programs print errors that they catch. If training goes on or finishes afterwards, the error counts for less."""
    # Buffered output comes last, so the finish may stand below the error that ended the program.
    ended_badly = {each.log for each in findings if _ends_a_process(each)}
    finishes = {each.log: each.line for each in findings if each.kind == "finish" and each.log not in ended_badly}
    for finding in findings:
        # A trainer may run to its last step with a loss that is not finite.
        has_finished = finding.line < finishes.get(finding.log, 0) and finding.signature is not DIVERGED
        went_on = has_finished or finding.losses_after >= SEEMS_SURVIVED
        if finding.losses_after >= SURELY_SURVIVED or (went_on and finding.kind in ("echo", "error", "reason")):
            continue
        yield replace(finding, kind="warning") if went_on and finding.kind in ("cause", "traceback") else finding


def _without_shutdown_noise(findings: list[Finding]) -> list[Finding]:
    """Drop what threads and peers print while a finished job shuts down, unless a process then failed."""
    has_finished = any(each.kind == "finish" and each.losses_after < SEEMS_SURVIVED for each in findings)
    findings = [each for each in findings if each.kind != "finish"]
    if not has_finished or any(_ends_a_process(each) for each in findings if each.kind != "warning"):
        return findings

    def is_noise(finding: Finding) -> bool:
        if finding.raised_in == "side":
            # The last checkpoint may be written by a thread.
            return finding.signature.cause not in ("storage", "hardware")
        return finding.raised_in is None and finding.kind in ("echo", "warning", "notice", "error")

    return [finding for finding in findings if not is_noise(finding)]


def _ends_a_process(finding: Finding) -> bool:
    return _is_bad_exit(finding) or (finding.raised_in == "main" and finding.losses_after < SEEMS_SURVIVED)


def _is_bad_exit(finding: Finding) -> bool:
    """Whether a launcher or Slurm says that a process did not end well."""
    return finding.kind in ("death", "abort", "teardown", "end") or finding.signature.name in _EXITS


def _unexplained(findings: list[Finding]) -> list[Finding]:
    """Without what only followed from the job's end, from the step's teardown, or from waiting for another rank."""
    ends = _first_lines(each for each in findings if each.kind == "end")
    teardowns = _first_lines(each for each in findings if each.kind == "teardown")
    hangs = _first_lines(each for each in findings if each.signature.cause == "hang")
    victims = {each.origin.rank for each in findings if _lost_a_peer(each)} - {None}
    node_failed = any(each.kind == "end" and each.signature.cause == "hardware" for each in findings)

    def follows(finding: Finding, first_lines: dict[int, int]) -> bool:
        return finding.line > first_lines.get(finding.log, finding.line)

    def is_explained(finding: Finding) -> bool:
        # Slurm takes minutes to notice a dead node, so that news comes after its consequences.
        if node_failed and finding.kind != "end":
            return finding.kind != "cause" or (follows(finding, ends) and not _is_proof(finding.signature))
        if finding.kind not in ("death", "traceback", "abort"):
            return finding.kind != "end" and follows(finding, ends)
        return (
            any(follows(finding, first_lines) for first_lines in (ends, teardowns, hangs))
            or bool(ends and finding.log not in ends)
            or bool(hangs and finding.kind == "abort")  # That is how torch's watchdog ends a waiting rank.
            or all(subject.rank in victims for subject in finding.named or [finding.origin])
        )

    return [finding for finding in findings if not is_explained(finding)]


def _first_lines(findings: Iterable[Finding]) -> dict[int, int]:
    return {finding.log: finding.line for finding in sorted(findings, key=lambda finding: -finding.line)}


def _lost_a_peer(finding: Finding) -> bool:
    return finding.kind in ("stall", "echo") and finding.signature.role in ("victim", "names")


def _is_proof(signature: Signature) -> bool:
    return signature.role in ("culprit", "names") and signature.cause == "hardware"


@dataclass(frozen=True)
class _Case:
    findings: list[Finding]
    roster: Roster

    def candidates(self) -> Iterator[Finding]:
        """From the most telling to the least."""
        yield from self._causes()
        for kind in ("death", "traceback", "abort"):
            yield from sorted(self._of(kind), key=lambda each: not self._hosts([each]))
        mild = self._of("warning", "notice")
        if self._of("stall") or (self._of("echo", "teardown") and not self._of("end")):
            yield from filter(self._stands_out, {each.signature: each for each in mild}.values())
        for kinds in (("stall",), ("end",), ("echo", "teardown")):
            yield from sorted(self._of(*kinds), key=lambda each: each.signature.order)
        yield from (each for each in self._of("error") if not each.losses_after and each.lines_after < _LAST_LINES)
        went_on = {each.signature for each in mild if not each.is_last_word}
        yield from (each for each in mild if each.signature not in went_on)

    def verdict(self, finding: Finding) -> Verdict:
        alike = [finding] if finding.kind in ("death", "abort") else self._alike(finding)
        signature = self._in_view_of(finding.signature, alike if finding.kind == "abort" else self._alike(finding))
        blamed = self._blamed(signature, alike)
        hosts = tuple(sorted({each.host for each in blamed if each.host}))
        ranks = tuple(sorted({each.rank for each in blamed if each.rank is not None}))
        proven = bool(hosts) and _is_proof(signature) and finding.kind == "cause"
        if not hosts and signature.cause == "hardware" and signature.role in ("culprit", "suspect"):
            hosts = self._only_host_to_fail()
        detail = f"{signature.says} {_writer(finding.origin)}: {finding.quote}{self._reason(finding)}"
        return Verdict(signature.cause, detail, signature.retry, hosts, ranks, proven)

    def _reason(self, finding: Finding) -> str:
        """Quote the line that says why, for a finding that only says that something failed."""
        reasons = [each for each in self.findings if finding.signature.name in each.signature.explains]
        best = min(reasons, key=lambda each: (each.signature.order, each.origin != finding.origin), default=None)
        return f" The log also says: {best.quote}" if best and best.quote not in finding.quote else ""

    def _only_host_to_fail(self) -> tuple[str, ...]:
        """Return the one host whose tasks exited before Slurm ended the others, unless they may have lost a peer."""
        teardowns = _first_lines(self._of("teardown"))

        def is_early(finding: Finding) -> bool:
            return finding.line < teardowns.get(finding.log, finding.line + 1)

        early = list(filter(is_early, self.findings))
        hosts = self._hosts([each for each in early if _is_bad_exit(each)])
        is_clear = len(hosts) == 1 < len(self.roster.hosts) and not any(map(_lost_a_peer, early))
        return tuple(hosts) if is_clear else ()

    def _causes(self) -> list[Finding]:
        """Within a log the first explains the rest. Between logs a restart elsewhere is cheaper than giving up."""
        causes = self._of("cause")
        definite = [each for each in causes if each.signature.cause != "unknown"]
        first_lines = _first_lines(definite)
        firsts = [each for each in definite if each.line == first_lines[each.log]]
        proofs = sorted(
            (each for each in causes if _is_proof(each.signature)), key=lambda each: not self._hosts([each])
        )
        return [*proofs, *sorted(firsts, key=lambda each: each.signature.cause != "hardware"), *causes]

    def _in_view_of(self, signature: Signature, alike: list[Finding]) -> Signature:
        """What a line means depends on how many of the hosts report it."""
        hosts = self._hosts(alike)
        if signature.role != "names" and self.roster.are_most(hosts):
            usual = _NOT_THE_NODES if signature.cause == "hardware" and signature.role != "victim" else {}
            role = "victim" if signature.role == "victim" else "neither"
            return replace(signature, **{**usual, "role": role, **signature.everywhere})
        is_alone = len(hosts) == 1 < len(self.roster.hosts) and all(self._hosts([each]) for each in alike)
        return replace(signature, **signature.alone) if is_alone else signature

    def _blamed(self, signature: Signature, alike: list[Finding]) -> list[Origin]:
        if signature.role in ("culprit", "suspect"):
            return [subject for each in alike for subject in each.named or [each.origin]]
        if signature.role == "names":
            return [other for each in alike for other in each.named] or self._peers(alike)
        return self._silent(alike) if signature.cause == "hang" else []

    def _peers(self, alike: list[Finding]) -> list[Origin]:
        """The one host that all complaints are about, unless it lost a peer itself."""
        peers = {self.roster.at_address(each.peer) for each in alike if each.peer}
        victims = {each.origin.host for each in self.findings if _lost_a_peer(each)}
        return [peer for peer in peers if len(peers) == 1 and peer.host not in victims]

    def _silent(self, alike: list[Finding]) -> list[Origin]:
        """The ranks that most others waited for in vain, if one host has them all."""
        waiting = {each.origin.rank for each in self.findings if _lost_a_peer(each)}
        silent = [self.roster.complete(Origin(rank=rank)) for rank in self.roster.ranks - waiting]
        is_clear = all(each.origin.rank is not None for each in alike) and len(silent) < len(waiting - {None})
        return silent if is_clear and len({each.host for each in silent}) == 1 < len(self.roster.hosts) else []

    def _stands_out(self, mild: Finding) -> bool:
        """Whether a line that need not be fatal is the best explanation of what the victims report."""
        hosts = self._hosts(self._alike(mild))
        if mild.signature.cause == "config" or self.roster.are_most(hosts):
            return False
        if mild.kind == "notice":
            return bool(hosts) and hosts < self.roster.hosts
        return mild.signature.role != "neither" or not self._of("stall")

    def _of(self, *kinds: Kind) -> list[Finding]:
        return sorted((each for each in self.findings if each.kind in kinds), key=lambda each: (each.log, each.line))

    def _alike(self, finding: Finding) -> list[Finding]:
        if _is_proof(finding.signature) and finding.signature.role == "culprit":
            return [each for each in self._of(finding.kind) if each.signature.role == "culprit"]
        return [each for each in self.findings if each.signature is finding.signature]

    @staticmethod
    def _hosts(findings: list[Finding]) -> set[str]:
        return {subject.host for each in findings for subject in each.named or [each.origin] if subject.host}


def _writer(origin: Origin) -> str:
    if origin.rank is None:
        return f"The log of {origin.host} says" if origin.host else "The log says"
    return f"Rank {origin.rank} on {origin.host} wrote" if origin.host else f"Rank {origin.rank} wrote"
