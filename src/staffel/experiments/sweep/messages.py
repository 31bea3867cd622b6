"""Gathers the errors or the warnings of many runs, so that each is said once."""

from collections.abc import Iterable

from staffel.errors import InputError
from staffel.supervise.diagnosis.verdict import short_list

_MAX_SHOWN = 30


class Messages:
    def __init__(self) -> None:
        self._runs_by_text: dict[str, list[str]] = {}

    def add(self, run_name: str, texts: Iterable[str]) -> None:
        for text in texts:
            self._runs_by_text.setdefault(text, []).append(run_name)

    def add_error(self, run_name: str, error: InputError) -> None:
        """Add each fault of a refusal. One that lists things under a heading is a single fault."""
        lines = str(error).splitlines()
        self.add(run_name, [str(error)] if any(line.startswith(" ") for line in lines) else lines)

    def lines(self, run_count: int) -> list[str]:
        """Return each text, with its runs unless it concerns all of them."""
        lines = [
            text if len(names) >= run_count else f"{text} (In {short_list(names)}.)"
            for text, names in self._runs_by_text.items()
        ]
        more = len(lines) - _MAX_SHOWN
        return lines if more <= 0 else [*lines[:_MAX_SHOWN], f"There are {more} more."]

    def refuse_if_any(self, run_count: int) -> None:
        if self._runs_by_text:
            raise InputError("\n".join([*self.lines(run_count), "Nothing was written or queued."]))
