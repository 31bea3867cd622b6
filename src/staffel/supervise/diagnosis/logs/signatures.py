"""Matches log lines against the known messages in configs/log_signatures.yaml, which also explains the fields."""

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

_LITERAL_PREFIX = re.compile(r"(?:(?:[^\\.^$*+?{}\[\]|()]|\\\W)(?![*?{]))*")
_MIN_PREFIX_CHARS = 4


@dataclass(frozen=True, eq=False)
class Signature:
    """What one known message means."""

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
            optional = {key: entry[key] for key in ("kind", "alone", "everywhere", "explains") if key in entry}
            cause, retry, role = entry["means"]
            signature = Signature(entry["name"], cause, retry, role, entry["says"], order=order, **optional)
            self._by_function |= dict.fromkeys(entry.get("raised_in", ()), signature)
            self._patterns += [(_literal_prefix(text), re.compile(text), signature) for text in entry["match"]]
        self._any_prefix = re.compile(_trie_pattern({prefix for prefix, _, _ in self._patterns}))

    def find(self, text: str) -> tuple[Signature, re.Match[str]] | None:
        """Return the first signature that the text matches, and the match."""
        if self._any_prefix.search(text):
            for prefix, pattern, signature in self._patterns:
                if prefix in text and (match := pattern.search(text)):
                    return signature, match
        return None

    def raised_in(self, functions: Iterable[str]) -> Signature | None:
        """Return the signature of an exception that one of these functions raised, whatever its message."""
        return next(filter(None, map(self._by_function.get, functions)), None)


def _literal_prefix(pattern: str) -> str:
    match = _LITERAL_PREFIX.match(pattern)
    prefix = re.sub(r"\\(.)", r"\1", match[0] if match else "")
    if len(prefix) < _MIN_PREFIX_CHARS:
        raise ValueError(f"Log signature pattern {pattern!r} must start with {_MIN_PREFIX_CHARS} plain characters.")
    return prefix


def _trie_pattern(words: Iterable[str]) -> str:
    """Return a pattern for any of the words. It shares their prefixes, since `re` tries alternatives one by one."""
    ordered = sorted(words)
    if not ordered or not ordered[0]:
        return ""
    groups = itertools.groupby(ordered, lambda word: word[0])
    branches = [re.escape(first) + _trie_pattern(word[1:] for word in group) for first, group in groups]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
