"""Checks that a run's token files, and their copies on scratch, still hold what was submitted."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from staffel.run.directory import Submission
from staffel.storage.checksums import OriginalFiles, ReadGuard, find_changed_files
from staffel.storage.staging import NearestCopies, Staging
from staffel.storage.token_header import SUFFIXES, has_fingerprint


def changed_data(submission: Submission) -> str | None:
    """Describe the first file that has changed or is gone, and count the others."""
    found = list(_changes(submission))
    if len(found) > 1:
        return f"{found[0]} {len(found) - 1:,} more files are affected."
    return found[0] if found else None


def _changes(submission: Submission) -> Iterator[str]:
    originals, staging = OriginalFiles(submission), Staging.load(submission)
    # A run does without a source that it has a copy of.
    copied = {file.source for file in staging.files if not file.is_in_place} if staging else set()
    guards: list[ReadGuard] = []
    for file in (shard["file"] for dataset in submission.read("data") for shard in dataset["shards"]):
        prefix, fingerprint = file["prefix"], file.get("fingerprint", "")
        if gone := [prefix + suffix for suffix in SUFFIXES if _is_gone(prefix + suffix)]:
            if prefix not in copied:
                yield f"{gone[0]} is gone. Restore it."
        elif not originals.guards(prefix, fingerprint) and _has_another_fingerprint(prefix, fingerprint):
            yield f"{prefix}.bin has changed since the submit. Restore it, or submit again."
        guards += originals.guards(prefix, fingerprint)
    if staging:
        copies = NearestCopies(staging, None)
        guards += [copies.guard_for_copy(guard) for guard in guards if guard.prefix in copied]
    yield from map(str, find_changed_files(guards).values())


def _is_gone(path: str) -> bool:
    """Whether a file is certainly gone. One that is forbidden, or whose file system fails, may still be there."""
    try:
        Path(path).stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def _has_another_fingerprint(prefix: str, fingerprint: str) -> bool:
    with suppress(OSError):
        return all(os.access(prefix + suffix, os.R_OK) for suffix in SUFFIXES) and not has_fingerprint(
            prefix, fingerprint
        )
    return False
