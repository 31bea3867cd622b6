"""One pass over a log, which keeps the first line of each signature from each writer."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from staffel.supervise.diagnosis.logs.loss_reports import Progress
from staffel.supervise.diagnosis.logs.origins import MOST_WRITERS, Origin, Roster, named, remember, signed, split_prefix
from staffel.supervise.diagnosis.logs.tracebacks import Place, Raised, Tracebacks
from staffel.supervise.diagnosis.signatures import Kind, Signature, Signatures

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
# Reports of the loss after a line, from which on training seems to have survived it, and from which on it surely has.
# In between they may be older ones, from a buffer that was flushed when the process ended.
SEEMS_SURVIVED, SURELY_SURVIVED = 3, 200

_PIECE, _OVERLAP, _QUOTE = 4000, 500, 300
_ESCAPE = re.compile(r"\x1b\[[\d;?]{0,40}[A-Za-z]|[\x00-\x08\x0b\x0c\x0e-\x1f]+")
_NO_REASON = re.compile(r"\s*$|Exception raised from|Traceback |srun: |slurmstepd|\[?[EW]\d{3,4} ")
_QUOTED = re.compile(r"\s+raise |\s*\w+ \.{4,} |\++ ")  # Source code, an argument dump, `set -x`.
_MILD = re.compile(r"Warning: |\b(WARNING|INFO)\b|(?i:warning: |(not|to) import|skipping|retrying|ignoring)")
_MODULE_PATH = re.compile(r"[\w.]*")  # What may stand before the name of an exception.
_FROM_OUTSIDE = re.compile(
    r"[\w.]*(?:Runtime|OS|Timeout|Connection|Dist)\w*Error"
)  # No check of settings raises these.
_TORCHRUN_FIELD = re.compile(r" +(host|rank|exitcode) +: (\S{1,80})")


@dataclass
class Finding:
    signature: Signature
    kind: Kind
    quote: str
    origin: Origin
    named: list[Origin]
    peer: str | None  # The network address that the line complains of.
    log: int
    line: int
    losses_before: int
    raised_in: Place | None = None  # For the last line of a traceback.
    losses_after: int = 0
    lines_after: int = 0
    is_last_word: bool = False


class Reader:
    def __init__(self, number: int, owner: Origin, signatures: Signatures, roster: Roster) -> None:
        self._number, self._owner, self._signatures, self._roster = number, owner, signatures, roster
        self._findings: dict[tuple[object, ...], Finding] = {}
        self._subjects: Counter[Signature] = Counter()
        self._line = self._last_own_line = 0
        self._progress, self._tracebacks = Progress(), Tracebacks()
        self._last_error_lines: dict[Origin, int] = {}
        self._torchrun_reports: dict[Origin, dict[str, str]] = {}

    def read(self, lines: Iterable[str]) -> list[Finding]:
        self._roster.add(self._owner, slurms_name=True)
        for line in _cleaned(lines):
            if not line:
                self._last_error_lines.pop(self._owner, None)
                continue
            self._line += 1
            origin, text = split_prefix(line, self._owner)
            if origin.task is not None and origin.rank is not None:
                self._roster.add(origin)
            for start in range(0, max(len(text) - _OVERLAP, 1), _PIECE - _OVERLAP):
                self._take(text[start : start + _PIECE], origin)
        if not any(each.raised_in for each in self._findings.values()):
            for origin, raised in self._tracebacks.cut_off():
                self._take_exception(raised, origin)
        for finding in self._findings.values():
            finding.lines_after = self._line - finding.line
            finding.losses_after = self._progress.losses - finding.losses_before
            finding.is_last_word = finding.line >= self._last_own_line
        return [*self._findings.values(), *self._divergence()]

    def _divergence(self) -> Iterator[Finding]:
        if streak := self._progress.divergence():
            quote = _quote(streak.text, streak.column)
            yield Finding(DIVERGED, "cause", quote, streak.origin, [], None, self._number, streak.line, 0)

    def _take(self, text: str, origin: Origin) -> None:
        self._roster.learn(text, origin)
        if "NCCL " not in text or "INFO Using network" in text:
            self._last_own_line = self._line
        if self._is_nccls_last_error(text, origin):
            self._keep(NCCL_LAST_ERROR, "reason", _quote(text), origin)
        raised = self._tracebacks.take(text, origin)
        writer = self._torchrun_subject(text, origin)
        if writer is None or _QUOTED.match(text):
            return
        self._progress.take(text, origin, self._line)
        if raised:
            self._take_exception(raised, signed(text, writer))
        elif found := self._signatures.find(text):
            signature, match = found
            if kind := _kind(signature, text[: match.start()]):
                self._keep(signature, kind, _quote(text, match.start()), signed(text, writer), match)

    def _take_exception(self, raised: Raised, origin: Origin) -> None:
        signature, match = self._signatures.find(raised.text) or (None, None)
        if signature is None or signature.kind in ("error", "reason", "finish"):
            by_function = None if _FROM_OUTSIDE.match(raised.text) else self._signatures.raised_in(raised.functions)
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
                quote = f"{quote} It followed from: {first.quote}"[: 2 * _QUOTE]
            elif signature.retry == "no":
                return  # A mistake in the handler of a known failure must not forbid the restart.
        self._keep(signature, kind, quote, origin, match, raised.place)

    def _is_nccls_last_error(self, text: str, origin: Origin) -> bool:
        """torch prints NCCL's own reason on the line after `Last error:`. That line is empty if NCCL gave none."""
        is_next = self._last_error_lines.pop(origin, None) is not None
        if text.endswith("Last error:"):
            remember(self._last_error_lines, origin, self._line)
        return is_next and not _NO_REASON.match(text)

    def _torchrun_subject(self, text: str, origin: Origin) -> Origin | None:
        """torchrun's summary speaks for its workers. Those outside its Root Cause block only followed, and are None."""
        if text.startswith(("Root Cause (first", "Failures:", "Other Failures:")):
            remember(self._torchrun_reports, origin, {"root": "yes"} if text.startswith("Root") else {})
        if origin not in self._torchrun_reports or not (field := _TORCHRUN_FIELD.match(text)):
            return origin
        report = self._torchrun_reports[origin]
        report[field[1]] = field[2]
        if field[1] != "exitcode":
            return origin
        rank = report.pop("rank", "")
        worker = Origin(origin.host or report.pop("host", None), int(rank) if rank.isdecimal() else None, origin.task)
        self._roster.add(worker)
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
        others, peer = (named(match), match.groupdict().get("peer")) if match else ([], None)
        key = (signature, kind, origin, peer, *others)
        earlier = self._findings.get(key)
        tells_more = earlier and (kind == "error" or (raised_in == "main" and earlier.raised_in != "main"))
        if earlier and self._progress.losses - earlier.losses_before < SEEMS_SURVIVED and not tells_more:
            return
        if not earlier:
            if self._subjects[signature] and self._subjects.total() >= MOST_WRITERS:
                return
            self._subjects[signature] += len(others) or 1
        self._roster.add(origin)
        for other in others:
            self._roster.add(other, slurms_name=True)
        place = (self._number, self._line, self._progress.losses)
        self._findings[key] = Finding(signature, kind, quote, origin, others, peer, *place, raised_in)


def _cleaned(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        line = line.rstrip()
        if line.isprintable():
            yield line
        else:
            yield from map(str.rstrip, _ESCAPE.sub("", line).splitlines())


def _kind(signature: Signature, before: str) -> Kind | None:
    """Libraries quote fatal messages in their warnings, and go on. Only a hint at bad hardware is worth keeping."""
    if signature.kind in ("traceback", "error") and not _MODULE_PATH.fullmatch(before):
        # An exception that is named in the middle of a line was caught.
        return "reason" if signature.explains and not _MILD.search(before) else None
    if signature.kind not in ("cause", "echo", "reason") or not _MILD.search(before):
        return signature.kind
    return "warning" if signature.cause == "hardware" else None


def _quote(text: str, column: int = 0) -> str:
    """Shorten a line to the part around a column."""
    start = 0 if column < _QUOTE // 2 or len(text) <= _QUOTE else column - _QUOTE // 5
    return "..." * (start > 0) + text[start : start + _QUOTE].strip() + "..." * (len(text) > start + _QUOTE)
