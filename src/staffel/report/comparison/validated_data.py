"""Describes what a validation loss was measured on, and words how two such measurements differ."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from staffel.data.corpus.datasets import Dataset
from staffel.data.corpus.validation_samples import SHARED_SEED, ValidationSamples, validation_seed
from staffel.data.provenance import TokenizerIdentity
from staffel.errors import StaffelError
from staffel.run.directory import Run
from staffel.spec.schema.trainer import Spec


@dataclass(frozen=True, eq=False)
class ValidatedData:
    """One dataset, as one submission of a run has validated on it."""

    run: Run
    spec: Spec
    dataset: Dataset
    tokenizer: TokenizerIdentity | None

    @cached_property
    def held_out(self) -> str:
        """A digest of which tokens are held out. It does not depend on names, paths, weights or the order of shards."""
        shards = (shard for shard in self.dataset.shards if shard.holds_out)
        spans = sorted((shard.file.fingerprint, shard.validation_spans) for shard in shards)
        return hashlib.sha256(repr(spans).encode()).hexdigest()

    @cached_property
    def is_whole(self) -> bool:
        """Whether every held-out window is validated, so that the seed and the number of samples do not matter."""
        # Examples are counted from their index, which may be gone.
        with suppress(OSError, StaffelError):
            samples = ValidationSamples(self.spec, self.dataset)
            return samples.count == samples.stream.windows
        return False

    @property
    def samples(self) -> tuple[object, ...]:
        """All that decides which tokens' losses make up the validation loss."""
        spec = self.spec
        choice = () if self.is_whole else (self.dataset.fingerprint, validation_seed(spec), spec.validation_samples)
        return (self.held_out, spec.model.seq, self.counts_document_ends, *choice)

    @property
    def counts_document_ends(self) -> bool:
        return self.spec.train.eod_loss or self.dataset.has_examples

    @property
    def tokenizer_key(self) -> object:
        """A value that is equal for two runs whose tokenizers are known to be the same, or are both unknown."""
        recorded = self.tokenizer
        return (recorded.fingerprint, recorded.eod, recorded.bos) if recorded else self.spec.data.tokenizer


def unequal_measurements(measured: Sequence[ValidatedData]) -> Iterator[str]:
    """Yield a sentence, with the way out, for each way in which runs measure the loss on one dataset differently."""

    def differing(value: Callable[[ValidatedData], int]) -> str:
        values = sorted(set(map(value, measured)))
        return ", ".join(f"{one:,}" for one in values) if values[1:] else ""

    if lengths := differing(lambda data: data.spec.model.seq):
        yield (
            f"The validation samples differ in length (model.seq: {lengths}), and a longer context lowers the loss by "
            "itself. Judge such runs by `staffel evaluate` too."
        )
    if differing(lambda data: data.counts_document_ends):
        yield (
            "Only some of the runs count the loss after a document's end (train.eod_loss), where it is high. "
            "Judge such runs by `staffel evaluate` too."
        )
    if all(data.is_whole for data in measured):
        return
    if counts := differing(lambda data: data.spec.validation_samples):
        yield (
            f"The runs validate on different numbers of samples ({counts}), so a part of each difference is sampling "
            "noise. Give all runs the same validation.samples."
        )
    if seeds := differing(lambda data: validation_seed(data.spec)):
        yield (
            f"Different seeds ({seeds}) have chosen the validation samples, so a part of each difference is sampling "
            f"noise. Give all runs validation.seed={SHARED_SEED}."
        )
    if len({data.dataset.fingerprint for data in measured}) > len({data.held_out for data in measured}):
        yield (
            "The runs draw different samples of the same held-out text, since their datasets have other shards too. "
            "Raise validation.samples until it covers all of that text."
        )
