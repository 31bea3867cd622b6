"""Reads a log in one pass, and keeps each writer's first line of each known signature."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from staffel.supervise.diagnosis.logs.loss_reports import LossReports
from staffel.supervise.diagnosis.logs.origins import (
    MAX_WRITERS,
    JobLayout,
    Origin,
    named_origins,
    put_bounded,
    split_prefix,
    with_stated_origin,
)
from staffel.supervise.diagnosis.logs.signatures import Kind, Signature, Signatures
from staffel.supervise.diagnosis.logs.tracebacks import Place, RaisedException, TracebackReader

TRACEBACK = Signature("traceback", "unknown", "yes", "neither", "Python raised an exception.", "traceback")
DIVERGED = Signature(
    "diverged",
    "numerics",
    "once",
    "neither",
    "The loss or the gradient norm is not finite from this step to the log's end. Go back to an earlier checkpoint. "
    "If that repeats at the same step, lower the learning rate or skip that data.",
)
NCCL_LAST_ERROR = Signature(
    "nccl-last-error",
    "unknown",
    "yes",
    "neither",
    "torch quoted NCCL's last error.",
    "reason",
    order=-1,
    explains=("nccl-failed", "nccl-misused", "nccl-peer-lost", "cannot-connect"),
)
# Training likely survived an error if the first number of loss reports follow it, and surely with the second.
# In between, the reports may be older ones from a buffer that was flushed when the process ended.
LIKELY_SURVIVED, SURELY_SURVIVED = 3, 200

_WINDOW_CHARS, _OVERLAP_CHARS = 4000, 500  # A longer line is searched in overlapping windows.
_QUOTE_CHARS = 300
_ESCAPE = re.compile(r"\x1b\[[\d;?]{0,40}[A-Za-z]|[\x00-\x08\x0b\x0c\x0e-\x1f]+")
_NO_REASON = re.compile(r"\s*$|Exception raised from|Traceback |srun: |slurmstepd|\[?[EW]\d{3,4} ")
_NOT_A_MESSAGE = re.compile(r"\s+raise |\s*\w+ \.{4,} |\++ ")  # Source code, an argument dump, `set -x`.
_MILD = re.compile(r"Warning: |\b(WARNING|INFO)\b|(?i:warning: |(not|to) import|skipping|retrying|ignoring)")
_MODULE_PATH = re.compile(r"[\w.]*")  # What may stand before the name of an exception.
# These exceptions are failures at run time, even if a function that checks settings raised them.
_RUNTIME_FAILURE = re.compile(r"[\w.]*(?:Runtime|OS|Timeout|Connection|Dist)\w*Error")
_TORCHRUN_FIELD = re.compile(r" +(host|rank|exitcode) +: (\S{1,80})")


@dataclass
class Finding:
    """A log line that matches a signature, and where it stands in its log."""

    signature: Signature
    kind: Kind
    quote: str
    origin: Origin
    named: list[Origin]  # The hosts or ranks that the line is about, if not its writer.
    peer: str | None  # The network address that the line complains of.
    log: int
    line: int
    losses_before: int
    raised_in: Place | None = None  # For the last line of a traceback.
    losses_after: int = 0
    lines_after: int = 0
    is_last_output: bool = False  # Whether only NCCL's routine lines follow.

    @property
    def subjects(self) -> list[Origin]:
        return self.named or [self.origin]

    @property
    def hosts(self) -> set[str]:
        return {subject.host for subject in self.subjects if subject.host}


class LogReader:
    def __init__(self, log_number: int, owner: Origin, signatures: Signatures, layout: JobLayout) -> None:
        self._log, self._owner, self._signatures, self._layout = log_number, owner, signatures, layout
        self._findings: dict[tuple[object, ...], Finding] = {}
        self._subject_counts: Counter[Signature] = Counter()
        self._line = self._last_output_line = 0
        self._loss_reports, self._tracebacks = LossReports(), TracebackReader()
        self._last_error_lines: dict[Origin, int] = {}
        self._torchrun_reports: dict[Origin, dict[str, str]] = {}

    def read(self, lines: Iterable[str]) -> list[Finding]:
        self._layout.add(self._owner, is_slurm_name=True)
        for line in _cleaned(lines):
            if not line:
                self._last_error_lines.pop(self._owner, None)
                continue
            self._line += 1
            origin, text = split_prefix(line, self._owner)
            if origin.task is not None and origin.rank is not None:
                self._layout.add(origin)
            for start in range(0, max(len(text) - _OVERLAP_CHARS, 1), _WINDOW_CHARS - _OVERLAP_CHARS):
                self._read_text(text[start : start + _WINDOW_CHARS], origin)
        if not any(finding.raised_in for finding in self._findings.values()):
            for origin, raised in self._tracebacks.unfinished():
                self._read_exception(raised, origin)
        for finding in self._findings.values():
            finding.lines_after = self._line - finding.line
            finding.losses_after = self._loss_reports.finite_losses - finding.losses_before
            finding.is_last_output = finding.line >= self._last_output_line
        findings = list(self._findings.values())
        if streak := self._loss_reports.divergence():
            quote = _quote(streak.text, streak.column)
            findings.append(Finding(DIVERGED, "cause", quote, streak.origin, [], None, self._log, streak.line, 0))
        return findings

    def _read_text(self, text: str, origin: Origin) -> None:
        self._layout.learn(text, origin)
        if "NCCL " not in text or "INFO Using network" in text:
            self._last_output_line = self._line
        if self._is_nccl_last_error(text, origin):
            self._keep(NCCL_LAST_ERROR, "reason", _quote(text), origin)
        raised = self._tracebacks.read_line(text, origin)
        writer = self._torchrun_subject(text, origin)
        if writer is None or _NOT_A_MESSAGE.match(text):
            return
        self._loss_reports.read_line(text, origin, self._line)
        if raised:
            self._read_exception(raised, with_stated_origin(text, writer))
        elif found := self._signatures.find(text):
            signature, match = found
            if kind := _kind_in_context(signature, text[: match.start()]):
                self._keep(signature, kind, _quote(text, match.start()), with_stated_origin(text, writer), match)

    def _read_exception(self, raised: RaisedException, origin: Origin) -> None:
        signature, match = self._signatures.find(raised.text) or (None, None)
        if signature is None or signature.kind in ("error", "reason", "finish"):
            by_function = None if _RUNTIME_FAILURE.match(raised.text) else self._signatures.raised_in(raised.functions)
            signature, match = by_function or TRACEBACK, None
        is_harmless = raised.place in ("cleanup", "warning")
        if is_harmless and signature.cause != "hardware":
            return
        kind = "warning" if is_harmless else signature.kind
        quote = _quote(raised.text, match.start() if match else 0)
        unknown_key = (TRACEBACK, "traceback", origin, None)
        # Of a chain of exceptions, the last is the one that the program did not handle.
        if raised.is_chained and kind == "traceback":
            first = self._findings.pop(unknown_key, None)
            if first:
                quote = f"{quote} It followed from: {first.quote}"[: 2 * _QUOTE_CHARS]
            elif signature.retry == "no":
                return  # A mistake in the handler of a known failure must not forbid the restart.
        self._keep(signature, kind, quote, origin, match, raised.place)

    def _is_nccl_last_error(self, text: str, origin: Origin) -> bool:
        """Return whether this is NCCL's reason, which torch prints after `Last error:` unless NCCL gave none."""
        is_next = self._last_error_lines.pop(origin, None) is not None
        if text.endswith("Last error:"):
            put_bounded(self._last_error_lines, origin, self._line)
        return is_next and not _NO_REASON.match(text)

    def _torchrun_subject(self, text: str, origin: Origin) -> Origin | None:
        """Return the worker that a line of torchrun's summary is about (None for a victim), or else the writer."""
        if text.startswith(("Root Cause (first", "Failures:", "Other Failures:")):
            put_bounded(self._torchrun_reports, origin, {"root": "yes"} if text.startswith("Root") else {})
        if origin not in self._torchrun_reports or not (field := _TORCHRUN_FIELD.match(text)):
            return origin
        report = self._torchrun_reports[origin]
        report[field[1]] = field[2]
        if field[1] != "exitcode":
            return origin
        rank = report.pop("rank", "")
        worker = Origin(origin.host or report.pop("host", None), int(rank) if rank.isdecimal() else None, origin.task)
        self._layout.add(worker)
        return worker if "root" in report else None

    def _keep(
        self,
        signature: Signature,
        kind: Kind,
        quote: str,
        origin: Origin,
        match: re.Match[str] | None = None,
        raised_in: Place | None = None,
    ) -> None:
        others, peer = (named_origins(match), match.groupdict().get("peer")) if match else ([], None)
        key = (signature, kind, origin, peer, *others)
        earlier = self._findings.get(key)
        tells_more = earlier and (kind == "error" or (raised_in == "main" and earlier.raised_in != "main"))
        if earlier and self._loss_reports.finite_losses - earlier.losses_before < LIKELY_SURVIVED and not tells_more:
            return
        if not earlier:
            if self._subject_counts[signature] and self._subject_counts.total() >= MAX_WRITERS:
                return
            self._subject_counts[signature] += len(others) or 1
        self._layout.add(origin)
        for other in others:
            self._layout.add(other, is_slurm_name=True)
        place = (self._log, self._line, self._loss_reports.finite_losses)
        self._findings[key] = Finding(signature, kind, quote, origin, others, peer, *place, raised_in)


def _cleaned(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        line = line.rstrip()
        if line.isprintable():
            yield line
        else:
            yield from map(str.rstrip, _ESCAPE.sub("", line).splitlines())


def _kind_in_context(signature: Signature, before: str) -> Kind | None:
    """Return a match's kind given the text before it, or None if a library only quotes it in a warning."""
    if signature.kind in ("traceback", "error") and not _MODULE_PATH.fullmatch(before):
        # An exception that is named in the middle of a line was caught.
        return "reason" if signature.explains and not _MILD.search(before) else None
    if signature.kind not in ("cause", "echo", "reason") or not _MILD.search(before):
        return signature.kind
    return "warning" if signature.cause == "hardware" else None  # A hint at bad hardware is always worth keeping.


def _quote(text: str, column: int = 0) -> str:
    """Shorten a line to the part around a column."""
    start = 0 if column < _QUOTE_CHARS // 2 or len(text) <= _QUOTE_CHARS else column - _QUOTE_CHARS // 5
    return "..." * (start > 0) + text[start : start + _QUOTE_CHARS].strip() + "..." * (len(text) > start + _QUOTE_CHARS)
