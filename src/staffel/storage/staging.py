"""Where a run's token files are copied to, and which copies are due. Jobs use it too, without numpy."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from staffel.errors import StorageError
from staffel.run.directory import Submission
from staffel.storage.checksums import Guard, Originals, faults
from staffel.storage.receipts import Item, Receipts
from staffel.storage.token_header import SUFFIXES, has_fingerprint


@dataclass(frozen=True)
class StagedFile:
    source: str  # The token file's prefix.
    fingerprint: str
    is_hidden: bool = False  # Only login nodes see the source.
    is_in_place: bool = False  # The source lies on scratch itself.

    @property
    def name(self) -> str:
        """Of its copies. With the fingerprint in it, other content never replaces what a live run reads."""
        source = Path(self.source)
        return f"{_short_name(source.parent)}/{source.name}-{self.fingerprint[:10]}"


@dataclass(frozen=True)
class _SubmittedFile(StagedFile):
    """A staged file of a submission, which knows what its source held."""

    guards: tuple[Guard, ...] = ()


@dataclass(frozen=True)
class Due:
    items: list[Item]
    warnings: list[str]


@dataclass(frozen=True)
class Staging:
    directory: str
    files: list[StagedFile]

    @classmethod
    def of(cls, submission: Submission) -> "Staging | None":
        if submission.spec().data.stage == "none":
            return None
        content: dict[str, Any] = submission.read("staging")
        guards = Originals(submission).guards
        files = [
            _SubmittedFile(**each, guards=guards(each["source"], each["fingerprint"])) for each in content["files"]
        ]
        return cls(content["directory"], list(files))

    def shared(self, file: StagedFile) -> str:
        """The prefix that all nodes can read."""
        return file.source if file.is_in_place else f"{self.directory}/{file.name}"

    def prefixes(self, node_directory: str | None) -> dict[str, str]:
        """What to read in place of each source. A node that could not get its own copy reads the shared one."""

        def nearest(file: StagedFile) -> str:
            own = f"{node_directory}/{file.name}"
            return own if node_directory and all(Path(own + each).exists() for each in SUFFIXES) else self.shared(file)

        return {file.source: nearest(file) for file in self.files}

    def due(self, *, on_login_node: bool, ask_sources: bool = True) -> Due:
        """What scratch lacks. Sizes and times decide, so an unchanged file is not opened."""
        receipts, items, orphans = Receipts(Path(self.directory)), [], []
        for file in (each for each in self.files if not each.is_in_place):
            is_in_sight = ask_sources and (on_login_node or not file.is_hidden)
            if is_in_sight and (stale := _stale(file, receipts)) is not None:
                items += stale
                continue
            is_altered = any(receipts.is_altered(file.name + each) for each in SUFFIXES)
            if is_altered or not has_fingerprint(self.shared(file), file.fingerprint):
                raise _beyond_repair(file, is_in_sight=is_in_sight)
            orphans += [file.source] * is_in_sight
        if not orphans:
            return Due(items, [])
        others = f" and {len(orphans) - 1} more" * (len(orphans) > 1)
        warning = f"{orphans[0]}.bin{others}: gone or changed since the submit. The run goes on with its earlier copy."
        return Due(items, [warning])

    def for_nodes(self, image: str | None) -> list[Item]:
        items = [Item.of(self.shared(file) + each, file.name + each) for file in self.files for each in SUFFIXES]
        return [Item.of(image, image_name(image)), *items] if image and Path(image).is_file() else items


class Copies:
    """Guards the copies of a run's token files. Their receipts are read only for blocks that have no checksums yet."""

    def __init__(self, staging: Staging, node_directory: str | None) -> None:
        self._staging, self.prefixes = staging, staging.prefixes(node_directory)
        self._files = {file.source: file for file in staging.files}
        self._receipts: dict[str, Receipts] = {}

    def nearest(self, guard: Guard) -> Guard:
        """Return the guard of the copy that is read in place of a source."""
        file, prefix = self._files[guard.prefix], self.prefixes[guard.prefix]
        if prefix == file.source:
            return guard
        directory = prefix.removesuffix(f"/{file.name}")
        return replace(
            guard, prefix=prefix, has_receipt=partial(self._has_receipt, directory, file.name + guard.suffix, guard)
        )

    def _has_receipt(self, directory: str, name: str, source: Guard, version: list[int]) -> bool:
        if directory in self._receipts and self._is_made_from(directory, name, source, version):
            return True
        # The copy may have been made again since the receipts were read.
        self._receipts = {each: Receipts(Path(each)) for each in {directory, self._staging.directory}}
        return self._is_made_from(directory, name, source, version)

    def _is_made_from(self, directory: str, name: str, source: Guard, version: list[int]) -> bool:
        """A node's copy comes from the source, or has the checksums of the copy on scratch that does."""
        own, original = self._receipts[directory], source.original.version
        expected = own.checksums(name, original) or self._receipts[self._staging.directory].checksums(name, original)
        return expected is not None and own.checksums(name) == expected and own.version(name) == version


def image_name(image: str) -> str:
    return f"{_short_name(Path(image).parent)}/{Path(image).name}"


def _short_name(directory: Path) -> str:
    return f"{directory.name[:40]}-{hashlib.sha256(os.fsencode(directory)).hexdigest()[:8]}"


def _stale(file: StagedFile, receipts: Receipts) -> list[Item] | None:
    """None if the source is no longer the one that was submitted."""
    with suppress(OSError):
        name = file.name
        stale = [it for each in SUFFIXES if not receipts.is_current(it := Item.of(file.source + each, name + each))]
        if not stale:
            return []
        guards = {it.path: it for it in file.guards} if isinstance(file, _SubmittedFile) else {}
        if has_fingerprint(file.source, file.fingerprint):
            due = [item for item in stale if not _keeps_its_copy(item, guards.get(item.source), receipts)]
            with_checksums = [guards[it.source] for it in due if it.source in guards and guards[it.source].is_complete]
            return None if faults(with_checksums) else due
    return None


def _keeps_its_copy(item: Item, source: Guard | None, receipts: Receipts) -> bool:
    """A large source with a new time is too slow to compare whole, so it never replaces a sound copy."""
    if source is None or source.original.checksums is not None:
        return False
    return receipts.checksums(item.name, source.original.version) is not None


def _beyond_repair(file: StagedFile, *, is_in_sight: bool) -> StorageError:
    lost = f"The copy of {file.source}.bin is gone or altered"
    if is_in_sight:
        return StorageError(f"{lost}, and so is the original. Restore it, or submit again to train on what is there.")
    return StorageError(f"{lost}, and the job cannot reach the original. Submit again, which copies it.")
