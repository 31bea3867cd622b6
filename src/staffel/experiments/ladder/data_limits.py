"""Finds how often a run of some length would read the target's data, since the scaling law assumes fresh tokens."""

from collections.abc import Sequence

from staffel.data.corpus.datasets import Dataset, blend_schedule
from staffel.data.corpus.sample_order import DataPosition, blend_at
from staffel.experiments.ladder.scaling import training_tokens
from staffel.spec.schema.trainer import Spec

# Up to about four epochs, repeated data is nearly as good as new (Muennighoff et al. 2023, arXiv 2305.16264).
_HARMLESS_EPOCHS = 4


def most_read(spec: Spec, datasets: Sequence[Dataset]) -> tuple[str, float]:
    """Return the name of the dataset that the spec reads most often, and its epochs."""
    seq = spec.model.seq
    position = DataPosition().with_blend_schedule(blend_schedule(spec, datasets))
    samples = position.advanced(training_tokens(spec) // seq).consumed_samples()
    read = (dataset for dataset in datasets if samples.get(dataset.fingerprint))
    epochs = {dataset.name: samples[dataset.fingerprint] / dataset.training(seq).windows for dataset in read}
    return max(epochs.items(), key=lambda entry: entry[1])


def repetition_warnings(subject: str, spec: Spec, datasets: Sequence[Dataset]) -> list[str]:
    """Return a warning if the spec reads a dataset more than once. `subject` begins the sentence."""
    name, epochs = most_read(spec, datasets)
    if round(epochs, 1) <= 1:
        return []
    effect = (
        f"Up to {_HARMLESS_EPOCHS} epochs, its loss should be only a little higher than the law says."
        if epochs <= _HARMLESS_EPOCHS
        else f"Beyond {_HARMLESS_EPOCHS} epochs the law does not hold, and its loss will be higher. Add data."
    )
    return [f"{subject} reads dataset {name} {epochs:,.1f} times, and the scaling law assumes fresh tokens. {effect}"]


def final_weights(spec: Spec, datasets: Sequence[Dataset]) -> dict[str, float]:
    """Return the weights by dataset that the spec's last `validation_loss` has. They add up to 1."""
    seq = spec.model.seq
    blend = blend_at(blend_schedule(spec, datasets), training_tokens(spec) // seq - 1)
    validated = [dataset for dataset in datasets if dataset.validation(seq).windows]
    weights = {dataset.name: blend[dataset.fingerprint] for dataset in validated if dataset.fingerprint in blend}
    weights = weights or {dataset.name: 1.0 for dataset in validated}
    return {name: weight / sum(weights.values()) for name, weight in weights.items()}
