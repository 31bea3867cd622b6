"""Lists how a new submission's data differs from the run's: in its blend, its tokenizer or its files' content."""

from collections.abc import Iterator, Sequence

from staffel.data.corpus.datasets import Dataset, initial_blend
from staffel.data.corpus.sample_order import pattern_counts
from staffel.data.provenance import TokenizerIdentity
from staffel.data.tokenfile import TokenFile
from staffel.run.directory import Run, Submission
from staffel.spec.changes import Change
from staffel.spec.schema.keys import FIXED, TRAINING
from staffel.storage.checksums import OriginalFiles, find_changed_files


def blend_changes(old: Sequence[Dataset], new: Sequence[Dataset]) -> Iterator[Change]:
    """Yield a change if the datasets' shares differ, and one for each dataset whose name stands for other tokens."""
    if initial_blend(new) and pattern_counts(initial_blend(old)) != pattern_counts(initial_blend(new)):
        before, after = _format_shares(old), _format_shares(new)
        yield Change("the blend", before, after if after != before else "nearly the same shares", TRAINING)
    fingerprints = {dataset.name: dataset.fingerprint for dataset in old}
    for dataset in new:
        is_replaced = dataset.name in fingerprints and dataset.fingerprint not in fingerprints.values()
        # A dataset with weight 0 counts too, since a later phase may give it a weight.
        if is_replaced and dataset.weight is not None:
            yield Change(f"dataset {dataset.name}", "its old content", "other content, read from its start", TRAINING)


def tokenizer_changes(old: TokenizerIdentity | None, new: TokenizerIdentity | None) -> Iterator[Change]:
    if old and new and old.fingerprint != new.fingerprint:
        yield Change("the data's tokenizer", old.name, new.name + ", with other ids", FIXED)


def content_changes(last: Submission | None, files: Sequence[TokenFile]) -> list[Change]:
    """Return a change for each file with the same fingerprint whose content may differ from what `last` read."""
    originals = OriginalFiles(last)
    changed = find_changed_files(guard for file in files for guard in originals.guards(file.prefix, file.fingerprint))
    return [Change(guard.path, "its submitted content", "written since", TRAINING) for guard in changed]


def checksums_to_freeze(run: Run, datasets: Sequence[Dataset], accepted: Sequence[Change]) -> dict[str, object]:
    """Return the token files' checksums for the next submission.

    Only the files among the `accepted` changes are recorded anew, so a file that changes meanwhile is still refused.
    """
    fingerprints = {shard.file.prefix: shard.file.fingerprint for dataset in datasets for shard in dataset.shards}
    changed_paths = {change.key for change in accepted}
    return OriginalFiles(run.last_submission()).for_next_submission(fingerprints, changed_paths, run.data_dir)


def _format_shares(datasets: Sequence[Dataset]) -> str:
    total = sum(initial_blend(datasets).values())
    return ", ".join(f"{dataset.name} {dataset.weight / total:.2%}" for dataset in datasets if dataset.weight)
