"""Carries the checksums of a run's token files from one submission to the next, and finds what has changed."""

from collections.abc import Sequence

from staffel.data.corpus.datasets import Dataset
from staffel.data.tokenfile import TokenFile
from staffel.run.directory import Run, Submission
from staffel.spec.changes import Change
from staffel.spec.schema.keys import OnChange
from staffel.storage.checksums import OriginalFiles, find_changed_files


def content_changes(last: Submission | None, files: Sequence[TokenFile]) -> list[Change]:
    """Return the files that keep their fingerprint, but cannot be shown to hold what the last submission read."""
    originals = OriginalFiles(last)
    changed = find_changed_files(guard for file in files for guard in originals.guards(file.prefix, file.fingerprint))
    return [Change(guard.path, "its submitted content", "written since", OnChange.TRAINING) for guard in changed]


def checksums_to_freeze(run: Run, sets: Sequence[Dataset], changes: Sequence[Change]) -> dict[str, object]:
    """Only a file among the accepted `changes` is recorded anew, so one that changes meanwhile is still refused."""
    fingerprints = {shard.file.prefix: shard.file.fingerprint for each in sets for shard in each.shards}
    return OriginalFiles(run.last_submission()).for_next_submission(
        fingerprints, {change.key for change in changes}, run.data_dir
    )
