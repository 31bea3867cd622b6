"""Collects everything that is wrong with a spec, so that one refusal can name it all."""

import difflib
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from staffel.errors import InputError

Keys = str | tuple[str, ...]
_MOST_ERRORS = 100


class Findings:
    """Errors and warnings, each led by the file and line that set the key at fault."""

    def __init__(self, *, dry_run: bool = False, default_place: str = "") -> None:
        self.errors: list[str] = []
        self.warnings: list[str] = []
        self.dry_run = dry_run
        self.default_place = default_place
        self._places: dict[str, tuple[int, str]] = {}
        self._serial = itertools.count()
        self._unusable: set[str] = set()

    def locate(self, key: str, place: str) -> None:
        """Record that `place` set `key`, and with it everything below `key`."""
        self._places[key] = next(self._serial), place

    def error_at(self, place: str, text: str) -> None:
        if len(self.errors) >= _MOST_ERRORS:
            raise InputError("\n".join([*self.errors, "There are more faults. Mend these first."]))
        _add(self.errors, f"{place}: {text}")

    def error(self, keys: Keys, text: str) -> None:
        """Report a fault in `keys`, unless it only follows from an earlier one."""
        if self.usable(keys):
            self.error_at(self._place(keys), text)

    def reject(self, key: str, text: str) -> None:
        """Report that `key` has no usable value. Checks that depend on it stay silent."""
        self.error(key, text)
        self.discard(key)

    def abort(self, key: str, text: str) -> NoReturn:
        self.abort_at(self._place(key), text)

    def abort_at(self, place: str, text: str) -> NoReturn:
        """Raise the errors so far, and a last one after which reading cannot go on."""
        _add(self.errors, f"{place}: {text}")
        raise InputError("\n".join(self.errors))

    def discard(self, key: str) -> None:
        self._unusable.add(key)

    def absent(self, keys: Keys, text: str) -> None:
        """Report something that only the cluster has. A dry run, which may be far from it, goes on without."""
        (self.warn if self.dry_run else self.error)(keys, text)

    def warn(self, keys: Keys, text: str) -> None:
        if self.usable(keys):
            _add(self.warnings, f"{self._place(keys)}: {text}" if keys else text)

    def usable(self, keys: Keys) -> bool:
        return not any(_within(key, bad) or _within(bad, key) for key in _listed(keys) for bad in self._unusable)

    def refuse_if_errors(self) -> None:
        if self.errors:
            raise InputError("\n".join(self.errors))

    def _place(self, keys: Keys) -> str:
        """Of several keys in conflict, the one set last is the likeliest mistake."""
        known = [self._places[each] for key in _listed(keys) for each in ancestry(key) if each in self._places]
        return max(known)[1] if known else self.default_place


def ancestry(key: str) -> Iterable[str]:
    """`a`, `a.b` and `a.b.c`."""
    return itertools.accumulate(key.split("."), "{}.{}".format)


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=cutoff)), None)


def either(choices: Iterable[object]) -> str:
    """`1, 2 or 4`."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def shown(path: Path) -> str:
    """A path as a person would type it from here."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _within(key: str, parent: str) -> bool:
    return key == parent or key.startswith(parent + ".")


def _listed(keys: Keys) -> tuple[str, ...]:
    return (keys,) if isinstance(keys, str) else keys


def _add(lines: list[str], line: str) -> None:
    if line not in lines:
        lines.append(line)
