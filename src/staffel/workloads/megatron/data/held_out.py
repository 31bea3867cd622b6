"""Decides which tokens of a run's training sets are held out. What a run has trained on is never held out later."""

from collections.abc import Iterator, Sequence

from staffel.data.corpus.datasets import Dataset, Shard
from staffel.data.corpus.holdout import hold_out
from staffel.data.tokenfile import TokenFile
from staffel.run.checkpoints import past_saves
from staffel.run.directory import Submission
from staffel.spec.schema.trainer import Spec


class Split:
    """`past` is the submission that the new one follows: the run's last, or in a new branch the parent's.

    `weights_from` is that of a run whose weights a new one starts from. On the same files, both hold out the same.
    """

    def __init__(self, spec: Spec, past: Submission | None = None, weights_from: Submission | None = None) -> None:
        self._validation = spec.validation
        self._past: Submission | None = None
        self._stored: dict[str, Shard] = {}
        self._cuts_ends = False
        self.known_files = (
            {it["file"]["fingerprint"] for each in past.read("data") for it in each["shards"]} if past else set()
        )
        if (model := past or weights_from) is None:
            return
        stored, is_same_split = _training_shards(model), model.spec().validation.split == spec.validation.split
        # A run whose first Staffel cut off the ends of its shards goes on so. That Staffel reads no other cut.
        if past and any(shard.held_out is None for shard in stored.values()):
            self._cuts_ends = is_same_split or not (past.code / "staffel/data/corpus/holdout.py").exists()
        elif is_same_split and past and (past.run.last_attempt() or past_saves.checkpoint_evidence(past.run)):
            self._past, self._stored = past, stored
        elif is_same_split and spec.validation.every_steps:
            self._stored = {fingerprint: shard for fingerprint, shard in stored.items() if shard.holds_out}

    def shards(self, files: Sequence[TokenFile]) -> list[Shard]:
        """Return the shards of one training set."""
        split = self._validation.split
        if isinstance(split, list) or self._cuts_ends:
            return [Shard.from_megatron_split(file, split) for file in files]
        for earlier in self._earlier_submissions():
            if all(file.fingerprint in self._stored for file in files):
                break
            self._stored = _training_shards(earlier) | self._stored
        new_files = [file for file in files if file.fingerprint not in self._stored]
        new_shards = hold_out(new_files, split if self._validation.every_steps else 0)
        known = self._stored | {shard.file.fingerprint: shard for shard in new_shards}
        return [
            Shard(file, file.tokens, file.tokens, tuple(known[file.fingerprint].validation_spans)) for file in files
        ]

    @property
    def began_without_validation(self) -> bool:
        return bool(self._past and not self._past.spec().validation.every_steps)

    def is_trained_on_whole(self, token_set: Dataset) -> bool:
        """Whether the run already trains on all of the set, as it does if validation was off when the set came."""
        stored = [self._stored.get(shard.file.fingerprint) for shard in token_set.shards]
        return all(shard and not shard.holds_out for shard in stored)

    def _earlier_submissions(self) -> Iterator[Submission]:
        """A set may have left the spec for a while."""
        if self._past is None:
            return
        for earlier in map(self._past.run.submission, range(self._past.number - 1, 0, -1)):
            if earlier.has("data") and earlier.spec().validation.split == self._validation.split:
                yield earlier


def _training_shards(submission: Submission) -> dict[str, Shard]:
    sets = map(Dataset.from_json, submission.read("data"))
    return {shard.file.fingerprint: shard for each in sets if each.weight is not None for shard in each.shards}
