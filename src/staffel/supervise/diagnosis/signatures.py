"""Known log messages and what each means. configs/log_signatures.yaml holds them, and explains the fields."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from staffel.supervise.diagnosis.verdict import Cause, Retry

Role = Literal["culprit", "suspect", "victim", "names", "neither"]
Kind = Literal[
    "cause",
    "end",
    "death",
    "traceback",
    "abort",
    "stall",
    "echo",
    "teardown",
    "warning",
    "notice",
    "error",
    "reason",
    "finish",
]

_PLAIN_START = re.compile(r"(?:(?:[^\\.^$*+?{}\[\]|()]|\\\W)(?![*?{]))*")
_SHORTEST_START = 4


@dataclass(frozen=True, eq=False)
class Signature:
    name: str
    cause: Cause
    retry: Retry
    role: Role
    says: str
    kind: Kind = "cause"
    order: int = 0
    alone: dict[str, Any] = field(default_factory=dict)
    everywhere: dict[str, Any] = field(default_factory=dict)
    explains: Sequence[str] = ()

    def __post_init__(self) -> None:
        for value, choices in ((self.cause, Cause), (self.retry, Retry), (self.role, Role), (self.kind, Kind)):
            if value not in get_args(choices):
                raise ValueError(f"Log signature {self.name}: {value!r} is not one of {', '.join(get_args(choices))}.")


class Signatures:
    def __init__(self, entries: list[dict[str, Any]]) -> None:
        self._patterns: list[tuple[str, re.Pattern[str], Signature]] = []
        self._by_function: dict[str, Signature] = {}
        for order, entry in enumerate(entries):
            signature = _signature(entry, order)
            self._by_function |= dict.fromkeys(entry.get("raised_in", ()), signature)
            self._patterns += [(_plain_start(text), re.compile(text), signature) for text in entry["match"]]
        self._any_start = re.compile(_as_tree({start for start, _, _ in self._patterns}))

    def find(self, text: str) -> tuple[Signature, re.Match[str]] | None:
        """The first signature in the list that the text matches."""
        if self._any_start.search(text):
            for start, pattern, signature in self._patterns:
                if start in text and (match := pattern.search(text)):
                    return signature, match
        return None

    def raised_in(self, functions: Iterable[str]) -> Signature | None:
        """Return the signature of an exception that one of these functions raised, whatever its message."""
        return next(filter(None, map(self._by_function.get, functions)), None)


def _signature(entry: dict[str, Any], order: int) -> Signature:
    optional = {key: entry[key] for key in ("kind", "alone", "everywhere", "explains") if key in entry}
    cause, retry, role = entry["means"]
    return Signature(entry["name"], cause, retry, role, entry["says"], order=order, **optional)


def _plain_start(pattern: str) -> str:
    match = _PLAIN_START.match(pattern)
    start = re.sub(r"\\(.)", r"\1", match[0] if match else "")
    if len(start) < _SHORTEST_START:
        raise ValueError(f"Log signature pattern {pattern!r} must start with {_SHORTEST_START} plain characters.")
    return start


def _as_tree(words: Iterable[str]) -> str:
    """A pattern for any of the words. `re` tries alternatives one by one, so shared beginnings are written once."""
    ordered = sorted(words)
    if not ordered or not ordered[0]:
        return ""
    groups = itertools.groupby(ordered, lambda word: word[0])
    branches = [re.escape(first) + _as_tree(word[1:] for word in group) for first, group in groups]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
