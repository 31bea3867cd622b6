"""Reads this rank's share of each global batch, one step ahead of the training."""

import dataclasses
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from megatron.core import parallel_state
from numpy.typing import NDArray

from staffel.data.corpus.datasets import Dataset
from staffel.data.corpus.packing import PackedExamples
from staffel.data.corpus.sample_order import DataPosition
from staffel.data.corpus.unread import MapRegions, TrainingSamples, UnreadText, Window
from staffel.data.corpus.validation_samples import ValidationSamples
from staffel.spec import batch_ramp
from staffel.spec.schema.trainer import Spec
from staffel.train.model.documents import PackedDocuments, held_positions, pack

MicroBatch = tuple[torch.Tensor, torch.Tensor, torch.Tensor, PackedDocuments | None, torch.Tensor | None]


@dataclass(frozen=True)
class Batch:
    """This rank's share of a global batch."""

    tokens: torch.Tensor  # [samples, seq]
    labels: torch.Tensor  # [samples, seq]
    weights: torch.Tensor  # [samples, seq] or [samples, 1]: the weight of each token's loss.
    global_tokens: int | None  # The sum of all ranks' loss weights, or None if only an all-reduce can tell.
    documents: Sequence[PackedDocuments] = ()  # One for each micro-batch, if attention stops at document borders.
    samples: torch.Tensor | None = None  # [samples, whole seq + 1], as all context ranks share them. Only on the host.
    is_padding: torch.Tensor | None = None  # [samples, seq], if the samples have padding and routers must ignore it.

    def to(self, device: torch.device) -> "Batch":
        tokens, labels, weights = (
            part.to(device, non_blocking=True) for part in (self.tokens, self.labels, self.weights)
        )
        documents = [part.to(device) for part in self.documents]
        is_padding = None if self.is_padding is None else self.is_padding.to(device, non_blocking=True)
        return Batch(tokens, labels, weights, self.global_tokens, documents, is_padding=is_padding)

    def micro_batches(self, size: int) -> Iterator[MicroBatch]:
        """Split the batch into micro-batches of `size` samples. With packed documents, each is one long row."""
        tensors, count = (self.tokens, self.labels, self.weights), len(self.tokens) // size
        masks: Sequence[torch.Tensor | None] = [None] * count
        if self.is_padding is not None:
            masks = self.is_padding.view(count, 1 if self.documents else size, -1).unbind()
        if not self.documents:
            return zip(*(tensor.split(size) for tensor in tensors), [None] * count, masks, strict=True)
        rows = (tensor.expand_as(self.tokens).reshape(count, -1).split(1) for tensor in tensors)
        return zip(*rows, self.documents, masks, strict=True)


def make_batch(
    spec: Spec,
    rows: NDArray[np.int64],
    weights: NDArray[np.float32],
    starts: NDArray[np.bool_] | None,
    global_tokens: int | None,
    lengths: NDArray[np.int64] | None = None,
) -> Batch:
    """Return this context rank's part of `rows`, which is [samples, seq + 1].

    `weights` are the loss weights, and `starts` marks each document's first token. Neither covers a row's last token.
    `lengths` count each row's tokens before its padding.
    """
    rank, size, micro_batch = parallel_state.get_context_parallel_rank(), spec.parallel.context, spec.train.micro_batch
    held = held_positions(spec.model.seq, rank, size)
    arrays = (rows.take(held, 1), rows.take(held + 1, 1), weights.take(held, 1) if weights.shape[1] > 1 else weights)
    documents = (
        [] if starts is None else [pack(part, rank, size) for part in np.split(starts, len(rows) // micro_batch)]
    )
    tokens, labels, held_weights = map(torch.from_numpy, arrays)
    is_padding = None if lengths is None else torch.from_numpy(held >= lengths[:, None])
    return Batch(tokens, labels, held_weights, global_tokens, documents, torch.from_numpy(rows), is_padding)


class BatchReader:
    """Reads training batches in a thread, one step ahead, and validation batches when they are asked for."""

    def __init__(
        self, spec: Spec, datasets: Sequence[Dataset], position: DataPosition, map_regions: MapRegions | None = None
    ) -> None:
        self._spec = spec
        self._position = position
        self._samples = TrainingSamples(datasets, position, spec.model.seq, spec.train.seed, map_regions)
        self._reader = ThreadPoolExecutor(1, "prefetch")
        self._prefetched: dict[range, Future[Batch]] = {}
        is_first_or_last_stage = parallel_state.get_pipeline_model_parallel_rank() in (0, spec.parallel.pipeline - 1)
        has_examples = any(dataset.has_examples for dataset in datasets)
        self._marks_padding = has_examples and spec.model.experts.count > 0
        self._needs_tokens = is_first_or_last_stage or spec.train.document_attention or self._marks_padding
        self._all_tokens_count = spec.train.eod_loss and not has_examples

    def training(self, first_sample: int, tokens: int = 0) -> Batch:
        """Return the batch that starts at this sample. Its size depends on the `tokens` trained on so far."""
        samples = range(first_sample, first_sample + batch_ramp.batch_size_at(self._spec, tokens))
        batch = self._prefetched.pop(samples, None) or self._reader.submit(self._read_training, samples)
        size = batch_ramp.batch_size_at(self._spec, tokens + len(samples) * self._spec.model.seq)
        first = dataclasses.replace(self._position, samples=samples.stop).at_batch(size).samples
        next_samples = range(first, first + size)
        self._prefetched = {next_samples: self._reader.submit(self._read_training, next_samples)}
        return batch.result()

    def validation(self, dataset: Dataset, size: int | None = None) -> Iterator[Batch]:
        """Yield a dataset's validation batches of `size` samples. The samples are the same in every call and layout."""
        size = size or self._spec.train.global_batch
        samples = ValidationSamples(self._spec, dataset)
        for first in range(0, samples.count, size):
            share = self._share(range(first, first + size))
            windows = [(samples.stream, samples.window(sample)) for sample in share if sample < samples.count]
            yield self._read(windows, len(share), min(size, samples.count - first))

    def _share(self, samples: range) -> range:
        """Return the samples of this data-parallel rank."""
        count = len(samples) // self._spec.data_parallel
        return samples[count * parallel_state.get_data_parallel_rank() :][:count]

    def _read_training(self, samples: range) -> Batch:
        windows = [self._samples.at(sample) for sample in self._share(samples)]
        return self._read(windows, len(windows), len(samples))

    def _read(self, windows: Sequence[Window], row_count: int, global_samples: int) -> Batch:
        """Read one sample from each window into a batch. Rows up to `row_count` are padded, with loss weight 0."""
        model, train = self._spec.model, self._spec.train
        rows = np.zeros((row_count, model.seq + 1), np.int64)
        weights = np.zeros((row_count, 1 if self._all_tokens_count else model.seq), np.float32)
        starts, lengths = np.zeros((row_count, model.seq), bool), np.full(row_count, model.seq)
        weights[: len(windows)] = 1
        for row, (stream, index) in enumerate(windows if self._needs_tokens else ()):
            if isinstance(stream, PackedExamples):
                sample = stream.sample(index, model.vocab)
                rows[row], weights[row], starts[row] = sample.ids, sample.is_answer[1:], sample.is_start[:-1]
                lengths[row] = sample.length
                continue
            rows[row] = stream.window(index, model.vocab)
            if train.needs_eod:
                ends = rows[row, :-1] == self._spec.data.eod
                if isinstance(stream, UnreadText):
                    ends[stream.seams(index)] = True
                starts[row, 1:] = ends[:-1]
                weights[row] = 1 if train.eod_loss else ~ends
        global_tokens = global_samples * model.seq if self._all_tokens_count else None
        borders = starts if train.document_attention else None
        return make_batch(self._spec, rows, weights, borders, global_tokens, lengths if self._marks_padding else None)
