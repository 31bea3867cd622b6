"""Says where a run's token files are staged, and which copies are due. Jobs use this too, so it needs no numpy."""

import hashlib
import os
from contextlib import suppress
from dataclasses import InitVar, dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from staffel.errors import StorageError
from staffel.run.directory import Submission
from staffel.storage.checksums import OriginalFiles, ReadGuard, find_changed_files
from staffel.storage.receipts import Receipts, SourceFile
from staffel.storage.token_header import SUFFIXES, has_fingerprint


@dataclass(frozen=True)
class StagedFile:
    """A token file, which is a `.bin` and an `.idx`, that the ranks read from a copy."""

    source: str  # The token file's prefix.
    fingerprint: str
    is_hidden: bool = False  # Only login nodes see the source.
    is_in_place: bool = False  # The source lies on scratch itself.

    @property
    def name(self) -> str:
        """The relative prefix of the copies. It holds the fingerprint, so new content never replaces a copy in use."""
        return f"{copy_name(self.source)}-{self.fingerprint[:10]}"


class DueCopies(NamedTuple):
    """The files that scratch lacks, and warnings about sources that are gone."""

    items: list[SourceFile]
    warnings: list[str]


@dataclass
class Staging:
    """The directory on scratch, and the files that a submission stages there. Its fields are `staging.json`."""

    directory: str
    files: list[StagedFile]
    originals: InitVar[OriginalFiles | None] = None

    def __post_init__(self, originals: OriginalFiles | None) -> None:
        self._originals = originals or OriginalFiles(None)

    @classmethod
    def load(cls, submission: Submission) -> "Staging | None":
        """Return what the submission stages, or None. The supervisor lacks the data schema, so this reads raw JSON."""
        if submission.read("spec").get("data", {}).get("stage", "none") == "none":
            return None
        stored = submission.read("staging")
        return cls(stored["directory"], [StagedFile(**fields) for fields in stored["files"]], OriginalFiles(submission))

    def scratch_prefix(self, file: StagedFile) -> str:
        """Return the prefix on scratch, which all nodes can read."""
        return file.source if file.is_in_place else f"{self.directory}/{file.name}"

    def due_copies(self, *, on_login_node: bool, check_sources: bool = True) -> DueCopies:
        """Return what scratch lacks. Sizes and times decide, so an unchanged file is not opened."""
        receipts, items, lost_sources = Receipts(Path(self.directory)), [], []
        for file in (file for file in self.files if not file.is_in_place):
            is_reachable = check_sources and (on_login_node or not file.is_hidden)
            if is_reachable and (stale := self._stale_copies(file, receipts)) is not None:
                items += stale
                continue
            is_altered = any(receipts.is_altered(file.name + suffix) for suffix in SUFFIXES)
            if is_altered or not has_fingerprint(self.scratch_prefix(file), file.fingerprint):
                raise _beyond_repair(file, is_reachable=is_reachable)
            if is_reachable:
                lost_sources.append(file.source)
        if not lost_sources:
            return DueCopies(items, [])
        lost = f"{lost_sources[0]}.bin" + (f" and {len(lost_sources) - 1} more" if len(lost_sources) > 1 else "")
        return DueCopies(items, [f"{lost}: gone or changed since the submit. The run goes on with its earlier copy."])

    def files_for_nodes(self, image: str | None) -> list[SourceFile]:
        """Return the files that each node's disk gets: the container image, if that is a file, and the data."""
        items = [
            SourceFile.from_path(self.scratch_prefix(file) + suffix, file.name + suffix)
            for file in self.files
            for suffix in SUFFIXES
        ]
        return [SourceFile.from_path(image, copy_name(image)), *items] if image and Path(image).is_file() else items

    def _stale_copies(self, file: StagedFile, receipts: Receipts) -> list[SourceFile] | None:
        """Return which of the `.bin` and the `.idx` to copy again, or None if the source is gone or has changed."""
        with suppress(OSError):
            name = file.name
            items = [SourceFile.from_path(file.source + suffix, name + suffix) for suffix in SUFFIXES]
            if not (stale := [item for item in items if not receipts.is_current(item)]):
                return []
            if has_fingerprint(file.source, file.fingerprint):
                guards = {guard.path: guard for guard in self._originals.guards(file.source, file.fingerprint)}
                due = {item.source: item for item in stale if not _keeps_copy(item, guards.get(item.source), receipts)}
                is_changed = find_changed_files(
                    guard for path, guard in guards.items() if path in due and guard.has_all_checksums
                )
                return None if is_changed else list(due.values())
        return None


class NearestCopies:
    """The copies that one node reads in place of the sources: on the node's disk if there, or else on scratch."""

    def __init__(self, staging: Staging, node_directory: str | None) -> None:
        self._scratch, self._files = staging.directory, {file.source: file for file in staging.files}
        self._receipts: dict[str, Receipts] = {}  # Read only for blocks that have no checksums yet.
        self.prefixes: dict[str, str] = {}  # By the source's prefix.
        for file in staging.files:
            local = f"{node_directory}/{file.name}"
            is_local = node_directory and all(Path(local + suffix).exists() for suffix in SUFFIXES)
            self.prefixes[file.source] = local if is_local else staging.scratch_prefix(file)

    def guard_for_copy(self, guard: ReadGuard) -> ReadGuard:
        """Return the guard of the copy that is read in place of a source."""
        file, prefix = self._files[guard.prefix], self.prefixes[guard.prefix]
        if prefix == file.source:
            return guard
        directory, name = prefix.removesuffix(f"/{file.name}"), file.name + guard.suffix
        return replace(guard, prefix=prefix, has_receipt=partial(self._has_receipt, directory, name, guard))

    def _has_receipt(self, directory: str, name: str, source: ReadGuard, version: list[int]) -> bool:
        if directory in self._receipts and self._is_made_from(directory, name, source, version):
            return True
        # The copy may have been made again since the receipts were read.
        self._receipts = {path: Receipts(Path(path)) for path in {directory, self._scratch}}
        return self._is_made_from(directory, name, source, version)

    def _is_made_from(self, directory: str, name: str, source: ReadGuard, version: list[int]) -> bool:
        """Return whether a copy was made from the source, or has the same checksums as the source's scratch copy."""
        own, submitted = self._receipts[directory], source.original.version
        expected = own.checksums(name, submitted) or self._receipts[self._scratch].checksums(name, submitted)
        return expected is not None and own.checksums(name) == expected and own.copy_version(name) == version


def copy_name(source: str) -> str:
    """Return the relative path of a file's copy. Each source directory gets a short name of its own."""
    path = Path(source)
    return f"{path.parent.name[:40]}-{hashlib.sha256(os.fsencode(path.parent)).hexdigest()[:8]}/{path.name}"


def _keeps_copy(item: SourceFile, source: ReadGuard | None, receipts: Receipts) -> bool:
    """Return whether to keep an intact copy although its source has a new time: the source is too large to compare."""
    if source is None or source.original.checksums is not None:
        return False
    return receipts.checksums(item.name, source.original.version) is not None


def _beyond_repair(file: StagedFile, *, is_reachable: bool) -> StorageError:
    lost = f"The copy of {file.source}.bin is gone or altered"
    if is_reachable:
        return StorageError(f"{lost}, and so is the original. Restore it, or submit again to train on what is there.")
    return StorageError(f"{lost}, and the job cannot reach the original. Submit again, which copies it.")
