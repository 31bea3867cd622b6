"""Gathers the errors or the warnings of many runs, so that each is said once."""

import re
from collections.abc import Iterable

from staffel.errors import InputError
from staffel.supervise.diagnosis.verdict import short_list

_MAX_SHOWN = 30


class Messages:
    def __init__(self) -> None:
        self._runs_by_pattern: dict[str, dict[str, str]] = {}  # Each run's own text, by its name.

    def add(self, run_name: str, texts: Iterable[str]) -> None:
        """Add a run's texts. Those that differ between runs only in the run's own path or name become one."""
        for text in texts:
            pattern = re.sub(rf"(?<=[/-]){re.escape(run_name)}(?![\w+-]|\.\w)", "*", text)
            self._runs_by_pattern.setdefault(pattern, {})[run_name] = text

    def add_error(self, run_name: str, error: InputError) -> None:
        """Add each fault of a refusal. One that lists things under a heading is a single fault."""
        lines = str(error).splitlines()
        self.add(run_name, [str(error)] if any(line.startswith(" ") for line in lines) else lines)

    def lines(self, run_count: int) -> list[str]:
        """Return each text as its first run has it, with its runs unless it concerns all of them."""
        lines = []
        for texts in self._runs_by_pattern.values():
            first = next(iter(texts.values()))
            lines.append(first if len(texts) >= run_count else f"{first} (In {short_list(list(texts))}.)")
        more = len(lines) - _MAX_SHOWN
        return lines if more <= 0 else [*lines[:_MAX_SHOWN], f"There are {more} more."]

    def refuse_if_any(self, run_count: int) -> None:
        if self._runs_by_pattern:
            raise InputError("\n".join([*self.lines(run_count), "Nothing was written or queued."]))
