"""Chooses the held-out windows that a run validates on. The blend, the layout and the dataset's name play no part."""

from staffel.data.corpus.datasets import Dataset
from staffel.data.corpus.sample_order import derive_seed, permute
from staffel.spec.schema.trainer import Spec

# A new run's `validation.seed`. It is the default of `train.seed`, which chose the samples of the first release's runs.
SHARED_SEED = 42


def keep_validation_seed(spec: Spec, earlier: Spec | None) -> None:
    """Fill in an unset `validation.seed`. A run that goes on from `earlier` keeps its samples, and so its curve."""
    if spec.validation.seed is None:
        spec.validation.seed = earlier.validation.seed if earlier else SHARED_SEED


def validation_seed(spec: Spec) -> int:
    """Return the seed of the samples. A run that is older than `validation.seed` has it unset."""
    return spec.train.seed if spec.validation.seed is None else spec.validation.seed


class ValidationSamples:
    """The first `count` windows of a seeded shuffle of a dataset's held-out `stream`."""

    def __init__(self, spec: Spec, dataset: Dataset) -> None:
        self.stream = dataset.validation(spec.model.seq)
        self.count = min(self.stream.windows, spec.validation_samples)
        self._key = derive_seed(validation_seed(spec), dataset.fingerprint, "validation")

    def window(self, sample: int) -> int:
        return permute(sample, self.stream.windows, self._key)
