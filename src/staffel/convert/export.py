"""Writes a checkpoint as a Hugging Face model, a block of rows at a time."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from staffel.convert import lora_adapters
from staffel.convert.checkpoint.arrays import DTYPES, Array, WeightReader, as_dtype, as_float32
from staffel.convert.export_target import RECEIPT, atomic_directory
from staffel.convert.hugging_face import hf_tensors, safetensors_files
from staffel.convert.hugging_face.hf_config import export_config
from staffel.convert.hugging_face.hf_tensors import Piece
from staffel.convert.hugging_face.hf_weights import INDEX, WEIGHT_FILES, HfWeights
from staffel.convert.hugging_face.tokenizer_files import GENERATION, SETTINGS, Files, stop_ids, write_files
from staffel.convert.megatron_lm.megatron_config import METADATA
from staffel.convert.megatron_lm.megatron_weights import open_weights
from staffel.data.model_files import CONFIG, model_file, read_settings
from staffel.data.provenance import TokenizerIdentity
from staffel.errors import InputError, NumericsError, StorageError, naming
from staffel.models.families.registry import architecture_of
from staffel.models.lora import trained_architecture
from staffel.run.checkpoints import committed, lora_base
from staffel.run.checkpoints.committed import Checkpoint
from staffel.run.directory import Run, Submission
from staffel.spec.schema.trainer import Spec
from staffel.storage.copier import ProgressCallback, check_space
from staffel.system.atomic import write_json
from staffel.system.permissions import Readers

_BLOCK_ELEMENTS = 1 << 22
SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class ExportRequest:
    """Which checkpoint to export, where to, and in which form."""

    run: Run
    step: int
    target: Path
    dtype: str | None = None  # Unset: the checkpoint's.
    shard_bytes: int = SHARD_BYTES
    overwrite: bool = False
    adapter: bool | None = None  # Unset: as `lora.export` says.

    def wants_adapter(self) -> bool:
        if self.adapter is None and (last := self.run.last_submission()) and last.has("spec"):
            return last.spec().lora.export == "adapter"
        return bool(self.adapter)


def checkpoint_at(run: Run, step: int | None) -> Checkpoint:
    """Return the checkpoint of `step`, or the newest. A thinned one will do."""
    offered = committed.with_weights(run)
    if found := next((checkpoint for checkpoint in offered if step in (None, checkpoint.step)), None):
        return found
    others = committed.suggest_other_steps(step, offered)
    raise InputError(f"{run.path} has no checkpoint{'' if step is None else f' of step {step}'}. {others}")


def writing_submission(run: Run, checkpoint: Checkpoint) -> Submission:
    """Return the submission that wrote a checkpoint. A later one may have changed what the weights compute."""
    for submission in (run.submission(checkpoint.manifest.submission), run.last_submission()):
        if submission and submission.has("spec"):
            return submission
    raise StorageError(f"{run.path} holds no spec, so the model's shape is unknown.")


def recorded_tokenizer(submission: Submission) -> TokenizerIdentity | None:
    return TokenizerIdentity.from_json(submission.read("tokenizer")) if submission.has("tokenizer") else None


def export(order: ExportRequest, tokenizer: Files, report: ProgressCallback = lambda *_: None) -> dict[str, Any]:
    """Write the export, and return its receipt.

    If a live run replaces or thins the checkpoint meanwhile, it is read again.
    """
    with naming(order.target), committed.holding(order.run, order.step):
        while True:
            checkpoint = checkpoint_at(order.run, order.step)
            try:
                return _export(order, checkpoint, tokenizer, report)
            except (OSError, StorageError, NumericsError):
                if _is_unchanged(order.run, checkpoint):
                    raise


def allowed_readers(order: ExportRequest, checkpoint: Checkpoint, spec: Spec) -> Readers:
    """Return who may read the weights that go into the export."""
    sources = [checkpoint.path / name for name in checkpoint.manifest.files]
    if spec.lora.rank and not order.wants_adapter():
        sources += [order.run.init_from_dir / name for name in checkpoint.manifest.base]
    # A thinned checkpoint lacks the optimizer's files.
    return Readers.allowed_by([checkpoint.path, *filter(Path.exists, sources)], order.target.parent)


def _is_unchanged(run: Run, checkpoint: Checkpoint) -> bool:
    now = checkpoint_at(run, checkpoint.step)
    return (now.path, now.manifest.files) == (checkpoint.path, checkpoint.manifest.files)


def _export(order: ExportRequest, checkpoint: Checkpoint, tokenizer: Files, report: ProgressCallback) -> dict[str, Any]:
    spec = writing_submission(order.run, checkpoint).spec()
    is_adapter, manifest = order.wants_adapter(), checkpoint.manifest
    # The index says where each tensor lies, and has no checksum of its own.
    if fault := manifest.damage(checkpoint.path, manifest.files.keys() & {METADATA}, checksums=True):
        raise StorageError(f"{checkpoint.path} is damaged: {fault}. Export another step.")
    saved = (lora_adapters.open_adapters if spec.lora.rank else open_weights)(checkpoint.path, spec)
    dtype = order.dtype or saved.dtypes[trained_architecture(spec).weights[0].name]
    config = _config(spec, dtype, tokenizer)
    if is_adapter:
        pieces = hf_tensors.pieces(trained_architecture(spec))
    else:
        pieces = hf_tensors.pieces(architecture_of(spec)) + _zero_biases(spec, config)
    total_bytes = sum(safetensors_files.size_bytes(piece.shape, dtype) for piece in pieces)
    with atomic_directory(order.target, allowed_readers(order, checkpoint, spec), overwrite=order.overwrite) as draft:
        check_space(order.target, total_bytes)
        for part in saved.parts(saved.model_shapes()):
            report(0, total_bytes)
            part.verify()
        weights = _merged(order.run, checkpoint, saved, spec) if spec.lora.rank and not is_adapter else saved
        blocks = _BlockWriter(weights, dtype, total_bytes, report)
        if is_adapter:
            blocks.write(draft / lora_adapters.WEIGHTS, pieces)
            write_json(
                draft / lora_adapters.CONFIG,
                lora_adapters.peft_config(spec, lora_base.published_name(order.run.init_from_dir)),
            )
        else:
            _write_weights(blocks, _shards(pieces, dtype, order.shard_bytes), draft)
            write_json(draft / CONFIG, config)
        write_files(tokenizer, draft)
        receipt = {
            "name": spec.name,
            "step": checkpoint.step,
            "tokens": manifest.tokens,
            "architecture": config["architectures"][0],
            "lora": ("adapter" if is_adapter else "merged") if spec.lora.rank else None,
            "dtype": dtype,
            "bytes": total_bytes,
            "files": sorted(path.name for path in draft.iterdir()),
        }
        write_json(draft / RECEIPT, receipt)
        if not _is_unchanged(order.run, checkpoint):
            raise StorageError(f"{checkpoint.path} has changed while it was read.")
    return receipt


def _merged(run: Run, checkpoint: Checkpoint, trained: WeightReader, spec: Spec) -> WeightReader:
    """Return the frozen base with the trained adapters added to it."""
    origin = run.init_from_dir
    lora_base.require_same(
        run, lora_base.describe_files(origin, lora_base.file_names(origin)), checkpoint.manifest.base
    )
    frozen = HfWeights(origin, spec) if (origin / CONFIG).exists() else open_weights(origin, spec)
    return lora_adapters.MergedWeights(frozen, trained, spec)


def _config(spec: Spec, dtype: str, tokenizer: Files) -> dict[str, Any]:
    """Return the export's config.json, with the tokenizer's special ids."""
    settings, generation = (json.loads(tokenizer.get(name, "{}")) for name in (SETTINGS, GENERATION))
    original = read_settings(model_file(str(Run(Path(spec.run_dir)).init_from_dir), CONFIG))
    is_qwen = settings["tokenizer_class"].startswith("Qwen2") if tokenizer else original.get("model_type") == "qwen2"
    # Left out, each would be its architecture's default, which is some other tokenizer's id.
    ids: dict[str, Any] = {"bos_token_id": None, "eos_token_id": spec.data.eod, "pad_token_id": None}
    if spec.data.learnt.stop_ids:
        ids["eos_token_id"] = stop_ids([spec.data.eod, *spec.data.learnt.stop_ids])
    ids |= {name: generation[name] for name in ("bos_token_id", "eos_token_id") if name in generation}
    return export_config(spec, dtype, original, has_qwen_tokenizer=is_qwen) | ids


def _zero_biases(spec: Spec, config: dict[str, Any]) -> list[Piece]:
    """Return zeros for the bias on the attention's output, where `attention_bias` implies one that the model lacks."""
    if not config.get("attention_bias") or spec.megatron.get("add_bias_linear"):
        return []
    name, rows = "model.layers.{}.self_attn.o_proj.bias", np.arange(spec.model.hidden)
    return [Piece(name.format(layer), "", layer, rows) for layer in range(spec.model.layers)]


def _shards(pieces: Sequence[Piece], dtype: str, most_bytes: int) -> list[list[Piece]]:
    """Divide the tensors among files of at most `most_bytes`. A larger tensor gets a file of its own."""
    shards: list[list[Piece]] = []
    room = -1
    for piece in pieces:
        if (size := safetensors_files.size_bytes(piece.shape, dtype)) > room:
            shards.append([])
            room = most_bytes
        shards[-1].append(piece)
        room -= size
    return shards


class _BlockWriter:
    """Writes safetensors files a block of rows at a time, and reports the progress."""

    def __init__(self, weights: WeightReader, dtype: str, total_bytes: int, report: ProgressCallback) -> None:
        self.dtype, self.total_bytes = dtype, total_bytes
        self._weights, self._report, self._done_bytes = weights, report, 0

    def write(self, path: Path, pieces: Sequence[Piece]) -> None:
        safetensors_files.write(path, {piece.name: piece.shape for piece in pieces}, self.dtype, self._blocks(pieces))

    def _blocks(self, pieces: Sequence[Piece]) -> Iterator[Array]:
        for piece in pieces:
            count = max(1, _BLOCK_ELEMENTS // math.prod(piece.columns))
            for first in range(0, len(piece.rows), count):
                yield (block := self._read(piece, piece.rows[first : first + count]))
                self._done_bytes += block.nbytes
                self._report(self._done_bytes, self.total_bytes)

    def _read(self, piece: Piece, rows: Array) -> Array:
        if not piece.key:
            return np.zeros(len(rows), DTYPES[self.dtype])
        block = self._weights.read(piece.key, piece.layer, range(rows.min(), rows.max() + 1))[rows - rows.min()]
        if not np.isfinite(as_float32(block)).all():
            raise NumericsError(f"{piece.name} is not finite. Export an earlier step.")
        return as_dtype(block, self.dtype)


def _write_weights(blocks: _BlockWriter, shards: list[list[Piece]], directory: Path) -> None:
    whole = WEIGHT_FILES[0]
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else whole
        blocks.write(directory / name, shard)
        places |= {piece.name: name for piece in shard}
    if shards[1:]:
        write_json(directory / (whole + INDEX), {"metadata": {"total_size": blocks.total_bytes}, "weight_map": places})
