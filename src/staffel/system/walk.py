"""Expands patterns, walks directories and removes them. A walk has size limits, and never follows a link cycle."""

import fnmatch
import glob
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from staffel.errors import InputError

MAX_DIRECTORIES = 100_000
MAX_ENTRIES = 2_000_000


class _Entry(NamedTuple):
    name: str
    is_directory: bool
    is_link: bool


class Walk:
    """One bounded search for a path or pattern that the user gave. Like a shell, it skips hidden names."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._listings: dict[str, list[_Entry]] = {}
        self._directories = self._entries = 0

    def matches(self, pattern: str) -> list[str]:
        """Return what `glob.glob(pattern, recursive=True)` would, in sorted order."""
        found = ["/" if pattern.startswith("/") else ""]
        parts = [part for part in pattern.split("/") if part]
        for number, part in enumerate(parts, 1):
            with_files = number == len(parts) and not pattern.endswith("/")
            found = list({path: None for parent in found for path in self._expand(parent, part, with_files=with_files)})
        return sorted(filter(None, found))

    def descendants(self, top: str) -> tuple[list[str], list[str]]:
        """Return the directories, with `top` itself, and the files at any depth. Each directory comes once."""
        if (real_top := os.path.realpath(top)) == "/":
            raise InputError(f"{self._subject} names the whole file system. Is a variable empty?")
        directories, files, seen, waiting = [], [], set(), [(top, real_top)]
        while waiting:
            directory, real = waiting.pop()
            if real in seen:
                continue
            seen.add(real)
            directories.append(directory)
            # With this order, a directory that has two names is listed under the one that sorts first.
            for entry in sorted(self._listing(directory), key=lambda entry: f"{entry.name}/", reverse=True):
                if entry.name.startswith("."):
                    continue
                path = _joined(directory, entry.name)
                if not entry.is_directory:
                    files.append(path)
                elif not entry.is_link:
                    waiting.append((path, _joined(real, entry.name)))
                elif not _leads_up(target := os.path.realpath(path), real, real_top):
                    waiting.append((path, target))
        return directories, sorted(files)

    def names_in(self, directory: str) -> list[str]:
        return [entry.name for entry in self._listing(directory)]

    def count_directory(self) -> None:
        self._directories += 1
        if self._directories > MAX_DIRECTORIES:
            raise self._too_large(f"{MAX_DIRECTORIES:,} directories")

    def count_entry(self) -> None:
        self._entries += 1
        if self._entries > MAX_ENTRIES:
            raise self._too_large(f"{MAX_ENTRIES:,} names")

    def _expand(self, parent: str, part: str, *, with_files: bool) -> list[str]:
        if part == "**":
            directories, files = self.descendants(parent)
            return directories + files if with_files else directories
        if not glob.has_magic(part):
            path = _joined(parent, part)
            return [path] if (os.path.lexists if with_files else os.path.isdir)(path) else []
        names = [entry.name for entry in self._listing(parent) if with_files or entry.is_directory]
        shown = [name for name in names if part.startswith(".") or not name.startswith(".")]
        return [_joined(parent, name) for name in fnmatch.filter(shown, part)]

    def _listing(self, directory: str) -> list[_Entry]:
        if directory not in self._listings:
            self.count_directory()
            listing = self._listings[directory] = []
            try:
                with os.scandir(directory or ".") as entries:
                    for entry in entries:
                        self.count_entry()
                        is_link = entry.is_symlink()
                        # For a link that points to itself, `entry.is_dir` raises, and `isdir` returns False.
                        is_directory = os.path.isdir(entry.path) if is_link else entry.is_dir()  # noqa: PTH112
                        listing.append(_Entry(entry.name, is_directory, is_link))
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                pass
        return self._listings[directory]

    def _too_large(self, bound: str) -> InputError:
        return InputError(f"{self._subject} leads through more than {bound}. Name the directories that you mean.")


def remove_trees(paths: Iterable[Path]) -> None:
    """Delete these directories with all that they hold. What is missing or cannot be deleted is passed over."""
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)


def _leads_up(target: str, *directories: str) -> bool:
    return any(Path(directory).is_relative_to(target) for directory in directories)


def _joined(directory: str, name: str) -> str:
    return directory + name if not directory or directory.endswith("/") else f"{directory}/{name}"
