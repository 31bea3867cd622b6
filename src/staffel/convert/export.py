"""Writes a checkpoint, or the mean of several, as a Hugging Face model, a block of rows at a time."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from staffel.convert import lora_adapters
from staffel.convert.adapter_base import require_faithful_adapter
from staffel.convert.average import MeanWeights, checkpoints_at, holding_all, require_same_model
from staffel.convert.checkpoint.arrays import Array, WeightReader, as_dtype, as_float32
from staffel.convert.checkpoint.torch_dist import TorchDist
from staffel.convert.export_target import RECEIPT, Receipt, atomic_directory
from staffel.convert.hugging_face import hf_tensors, safetensors_files
from staffel.convert.hugging_face.hf_config import export_config
from staffel.convert.hugging_face.hf_tensors import Piece
from staffel.convert.hugging_face.hf_weights import INDEX, WEIGHT_FILES, HfWeights
from staffel.convert.hugging_face.tokenizer_files import GENERATION, SETTINGS, Files, stop_ids, write_files
from staffel.convert.megatron_lm.megatron_config import METADATA
from staffel.convert.megatron_lm.megatron_weights import open_weights
from staffel.data.model_files import CONFIG, model_file, read_settings
from staffel.errors import InputError, NumericsError, StorageError, naming
from staffel.models.families.registry import export_family
from staffel.models.lora import trained_architecture
from staffel.run.checkpoints import lora_base
from staffel.run.checkpoints.committed import Checkpoint
from staffel.run.directory import Run, Submission
from staffel.run.frozen_plugins import spec_for_the_weights
from staffel.spec.plugins.tracebacks import blaming_plugins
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
    dtype: str | None = None  # None means the checkpoint's own type.
    shard_bytes: int = SHARD_BYTES
    overwrite: bool = False
    adapter: bool | None = None  # None leaves the choice to `lora.export`.
    average: tuple[int, ...] = ()  # The steps whose mean is exported, oldest first. The last is `step`.

    @property
    def steps(self) -> tuple[int, ...]:
        return self.average or (self.step,)

    def wants_adapter(self) -> bool:
        if self.adapter is None and (last := self.run.last_submission()) and last.has("spec"):
            return last.spec().lora.export == "adapter"
        return bool(self.adapter)


def checkpoint_at(run: Run, step: int | None) -> Checkpoint:
    """Return the checkpoint of `step`, or the newest if `step` is None. It need not have the optimizer's state."""
    return checkpoints_at(run, [step])[0]


def writing_submission(run: Run, checkpoint: Checkpoint) -> Submission:
    """Return the submission that wrote a checkpoint, or else the last, whose model may compute something else."""
    for submission in (run.submission(checkpoint.manifest.submission), run.last_submission()):
        if submission and submission.has("spec"):
            return submission
    raise StorageError(f"{run.path} holds no spec, so the model's shape is unknown.")


@blaming_plugins()
def export(request: ExportRequest, tokenizer: Files, report: ProgressCallback = lambda *_: None) -> Receipt:
    """Write the export, and return its receipt. A checkpoint that a live run replaces or thins is read again."""
    with naming(request.target), holding_all(request.run, request.steps):
        while True:
            checkpoints = checkpoints_at(request.run, request.steps)
            try:
                return _export(request, checkpoints, tokenizer, report)
            except (OSError, StorageError, NumericsError):
                if not _first_changed(request.run, checkpoints):
                    raise


def allowed_readers(request: ExportRequest, checkpoints: Sequence[Checkpoint], spec: Spec) -> Readers:
    """Return who may read the weights that go into the export."""
    sources = [checkpoint.path / name for checkpoint in checkpoints for name in checkpoint.manifest.files]
    if spec.lora.rank and not request.wants_adapter():
        sources += [request.run.init_from_dir / name for name in checkpoints[-1].manifest.base]
    directories = [checkpoint.path for checkpoint in checkpoints]
    # A thinned checkpoint lacks the optimizer's files.
    return Readers.allowed_by([*directories, *filter(Path.exists, sources)], request.target.parent)


def _first_changed(run: Run, checkpoints: Sequence[Checkpoint]) -> Path | None:
    """Return the first of these checkpoints that a live run has replaced or thinned since they were listed."""
    for before, now in zip(checkpoints, checkpoints_at(run, [each.step for each in checkpoints]), strict=True):
        if (now.path, now.manifest.files) != (before.path, before.manifest.files):
            return before.path
    return None


def checked_specs(request: ExportRequest, checkpoints: Sequence[Checkpoint]) -> list[Spec]:
    """Return the spec under which each checkpoint was written. Raise InputError if they cannot be averaged."""
    submissions = [writing_submission(request.run, checkpoint) for checkpoint in checkpoints]
    by_number = {submission.number: submission for submission in submissions}
    spec_by_number = {number: spec_for_the_weights(submission) for number, submission in by_number.items()}
    specs = [spec_by_number[submission.number] for submission in submissions]
    for checkpoint, spec in zip(checkpoints[:-1], specs, strict=False):
        require_same_model(checkpoint.step, spec, request.step, specs[-1])
    if request.average and specs[-1].lora.rank and request.wants_adapter():
        raise InputError(
            "The mean of LoRA adapters does not give the mean of their models, since each is a product of two "
            "matrices. Add --merged, which averages the merged weights."
        )
    return specs


def _open(checkpoint: Checkpoint, spec: Spec) -> TorchDist:
    # The index says where each tensor lies, and has no checksum of its own.
    if fault := checkpoint.manifest.damage(
        checkpoint.path, checkpoint.manifest.files.keys() & {METADATA}, checksums=True
    ):
        raise StorageError(f"{checkpoint.path} is damaged: {fault}. Export another step.")
    saved = (lora_adapters.open_adapters if spec.lora.rank else open_weights)(checkpoint.path, spec)
    saved.keep_only(saved.model_shapes())
    return saved


def _export(
    request: ExportRequest, checkpoints: Sequence[Checkpoint], tokenizer: Files, report: ProgressCallback
) -> Receipt:
    specs, is_adapter = checked_specs(request, checkpoints), request.wants_adapter()
    opened, spec = list(map(_open, checkpoints, specs)), specs[-1]
    dtype = request.dtype or opened[-1].dtypes[trained_architecture(spec).weights[0].name]
    config = _config(spec, dtype, tokenizer)
    if is_adapter:
        require_faithful_adapter(spec, request.run.init_from_dir)
        pieces = hf_tensors.pieces(trained_architecture(spec))
    else:
        # A spec that names no family has Llama's names for its tensors, and Mixtral has others.
        architecture = export_family(spec).architecture(spec)
        pieces = hf_tensors.pieces(architecture) + _zero_biases(spec, config) + hf_tensors.constants(spec)
    total_bytes = sum(_size_bytes(piece, dtype) for piece in pieces)
    readers = allowed_readers(request, checkpoints, spec)
    with atomic_directory(request.target, readers, overwrite=request.overwrite) as draft:
        check_space(request.target, total_bytes)
        for part in (part for saved in opened for part in saved.parts(saved.model_shapes())):
            report(0, total_bytes)
            part.verify()
        models = _merged(request.run, checkpoints, opened, specs) if spec.lora.rank and not is_adapter else opened
        weights = MeanWeights(models) if request.average else models[0]
        shards = {lora_adapters.WEIGHTS: pieces} if is_adapter else _shards(pieces, dtype, request.shard_bytes)
        _BlockWriter(weights, dtype, total_bytes, report).write(draft, shards)
        if is_adapter:
            base_name = lora_base.published_name(request.run.init_from_dir)
            write_json(draft / lora_adapters.CONFIG, lora_adapters.peft_config(spec, base_name))
        else:
            write_json(draft / CONFIG, config)
        write_files(tokenizer, draft)
        receipt = {
            "name": spec.name,
            "step": request.step,
            "average": list(request.average) or None,
            "tokens": checkpoints[-1].manifest.tokens,
            "architecture": config["architectures"][0],
            "lora": ("adapter" if is_adapter else "merged") if spec.lora.rank else None,
            "dtype": dtype,
            "bytes": total_bytes,
            "files": sorted(path.name for path in draft.iterdir()),
        }
        write_json(draft / RECEIPT, receipt)
        if changed := _first_changed(request.run, checkpoints):
            raise StorageError(f"{changed} has changed while it was read.")
    return receipt


def _merged(
    run: Run, checkpoints: Sequence[Checkpoint], adapters: Sequence[WeightReader], specs: Sequence[Spec]
) -> Sequence[WeightReader]:
    """Return, for each checkpoint, the frozen base with that checkpoint's adapters added to it."""
    base_dir = run.init_from_dir
    files = lora_base.describe_files(base_dir, lora_base.file_names(base_dir))
    for checkpoint in checkpoints:
        lora_base.require_same(run, files, checkpoint.manifest.base)
    frozen = (HfWeights if (base_dir / CONFIG).exists() else open_weights)(base_dir, specs[-1])
    return [lora_adapters.MergedWeights(frozen, trained, spec) for trained, spec in zip(adapters, specs, strict=True)]


def _config(spec: Spec, dtype: str, tokenizer: Files) -> dict[str, Any]:
    """Return the export's config.json, with the tokenizer's special ids."""
    settings, generation = (json.loads(tokenizer.get(name, "{}")) for name in (SETTINGS, GENERATION))
    original = read_settings(model_file(str(Run(Path(spec.run_dir)).init_from_dir), CONFIG))
    is_qwen = settings["tokenizer_class"].startswith("Qwen2") if tokenizer else original.get("model_type") == "qwen2"
    # An id that is left out would get the architecture's default, which belongs to another tokenizer.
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
    return [Piece(name.format(layer), "", (), rows) for layer in range(spec.model.layers)]


def _size_bytes(piece: Piece, dtype: str) -> int:
    return safetensors_files.size_bytes(piece.shape, piece.dtype_among(dtype))


def _shards(pieces: Sequence[Piece], dtype: str, most_bytes: int) -> dict[str, list[Piece]]:
    """Return the tensors of each file, by file name. A file has at most `most_bytes`, or else a single tensor."""
    shards: list[list[Piece]] = []
    room = -1
    for piece in pieces:
        if (size := _size_bytes(piece, dtype)) > room:
            shards.append([])
            room = most_bytes
        shards[-1].append(piece)
        room -= size
    if len(shards) == 1:
        return {WEIGHT_FILES[0]: shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


class _BlockWriter:
    """Writes safetensors files a block of rows at a time, and reports the progress."""

    def __init__(self, weights: WeightReader, dtype: str, total_bytes: int, report: ProgressCallback) -> None:
        self._weights, self._dtype, self._report = weights, dtype, report
        self._done_bytes, self._total_bytes = 0, total_bytes

    def write(self, directory: Path, shards: dict[str, list[Piece]]) -> None:
        """Write each file, and an index if there are several."""
        for name, pieces in shards.items():
            # The widest type comes first, so that each tensor starts at a multiple of its element's size.
            ordered = sorted(pieces, key=lambda piece: not piece.is_fp32)
            tensors = {piece.name: (piece.shape, piece.dtype_among(self._dtype)) for piece in ordered}
            safetensors_files.write(directory / name, tensors, self._blocks(ordered))
        if len(shards) > 1:
            places = {piece.name: name for name, pieces in shards.items() for piece in pieces}
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": places}
            write_json(directory / (WEIGHT_FILES[0] + INDEX), index)

    def _blocks(self, pieces: Sequence[Piece]) -> Iterator[Array]:
        for piece in pieces:
            count = max(1, _BLOCK_ELEMENTS // math.prod(piece.columns))
            for first in range(0, len(piece.rows), count):
                yield (block := self._read(piece, piece.rows[first : first + count]))
                self._done_bytes += block.nbytes
                self._report(self._done_bytes, self._total_bytes)

    def _read(self, piece: Piece, rows: Array) -> Array:
        if not piece.key:
            return as_dtype(np.full(len(rows), piece.constant or 0, np.float32), self._dtype)
        block = self._weights.read(piece.key, piece.index, range(rows.min(), rows.max() + 1))[rows - rows.min()]
        if not np.isfinite(as_float32(block)).all():
            raise NumericsError(f"{piece.name} is not finite. Export an earlier step.")
        return as_dtype(block, piece.dtype_among(self._dtype))
