"""Checks and fetches a pretrained model on the login node."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from staffel.convert.hugging_face import hf_config
from staffel.convert.megatron_lm import megatron_arguments, megatron_config
from staffel.convert.pretrained import PretrainedModel
from staffel.data import model_files
from staffel.errors import InputError, StaffelError, explained
from staffel.models.families.registry import NEUTRAL_FIELDS
from staffel.models.lr_schedule import learning_rate
from staffel.run.checkpoints import committed, lora_base, past_saves
from staffel.run.directory import Run
from staffel.spec import batch_ramp
from staffel.spec.findings import Findings
from staffel.spec.schema.trainer import Spec
from staffel.storage.copier import ProgressCallback
from staffel.storage.run_transfer import link_or_copy
from staffel.system import permissions

# One changes these on purpose, as to extend the context.
_MAY_DIFFER = ("model.rope_base", "model.rope_scaling", "model.norm_eps", "megatron.window_size")
_SAME_RATE = 0.02
_OF_THE_TRAINING = {
    "train.global_batch": "global_batch_size",
    "model.seq": "seq_length",
    "optim.lr": "lr",
    "optim.min_lr": "min_lr",
    "optim.weight_decay": "weight_decay",
    "optim.eps": "adam_eps",
    "optim.clip": "clip_grad",
    "model.dropout": "hidden_dropout",
    "train.document_attention": "reset_attention_mask",
}


def check(spec: Spec, findings: Findings) -> tuple[int, int] | None:
    """A model on the Hub is checked by its config here, and by its weights once they are fetched.

    Returns the step and the tokens that the run goes on from, if it takes those too.
    """
    try:
        model = PretrainedModel.for_a_new_run(spec.init_from.path or "", spec.init_from.step)
        known_errors = len(findings.errors)
        _compare(spec, model, findings)
        if model.config:
            _check_hugging_face(spec, model, findings)
        if len(findings.errors) > known_errors or not findings.is_usable(("model", "megatron")):
            return None
        if model.checkpoint:
            return _check_megatron_lm(spec, model.checkpoint, findings)
        if not model_files.is_hub_name(model.source):
            _check_weights(spec, model, Path(model.source))
    except (StaffelError, OSError) as error:
        findings.error("init_from.path", _of_the_origin(spec, error))
    return None


def fetch(spec: Spec, run: Run, report: ProgressCallback) -> None:
    """With a copy of its own, a job needs no network and no further binds, and the source may be deleted."""
    try:
        model = PretrainedModel.at(spec.init_from.path or "", spec.init_from.step)
        if directory := model.checkpoint:
            names = _megatron_lm_files(spec, directory)
        else:
            directory = _download(spec, model) if model_files.is_hub_name(model.source) else Path(model.source)
            names = _hugging_face_files(spec, directory)
    except InputError as error:
        raise InputError(_of_the_origin(spec, error)) from None
    draft = run.init_from_dir.with_name(f".{run.init_from_dir.name}.draft")
    link_or_copy(directory, [name for name in names if model_files.local_file(directory, name)], draft, report)
    if not model.checkpoint:
        lora_base.store_name(draft, model.source)
    # Only now, since the old copy may be the very source.
    committed.delete([run.init_from_dir])
    draft.rename(run.init_from_dir)


def share_origin(source: Run, run: Run, report: ProgressCallback) -> None:
    draft = run.init_from_dir.with_name(f".{run.init_from_dir.name}.draft")
    link_or_copy(source.init_from_dir, lora_base.file_names(source.init_from_dir), draft, report)
    draft.rename(run.init_from_dir)


def _of_the_origin(spec: Spec, error: StaffelError | OSError) -> str:
    return f"init_from.path={spec.init_from.path}: {explained(error)}"


def _value(spec: Spec, key: str) -> Any:
    section, _, name = key.partition(".")
    return spec.megatron.get(name) if section == "megatron" else functools.reduce(getattr, key.split("."), spec)


def differing_keys(spec: Spec, theirs: Mapping[str, Any]) -> list[str]:
    return [key for key, other in theirs.items() if (_value(spec, key) or None) != (other or None)]


def _compare(spec: Spec, model: PretrainedModel, findings: Findings) -> None:
    theirs = model.keys
    if model.config:
        if spec.model.family:
            theirs = theirs | {"model.family": model.config["model_type"]}
        theirs = dict.fromkeys((f"megatron.{name}" for name in spec.megatron.keys() - NEUTRAL_FIELDS), False) | theirs
    for key in differing_keys(spec, theirs):
        own, other = _value(spec, key), theirs[key]
        if key in ("data.eod", "data.tokenizer") or (key == "megatron.window_size" and model.config):
            continue
        if key == "model.tied" and model.config and not own:
            # The weights decide, since a config that ties may come with two matrices.
            continue
        difference = f"{key}={_typed(own)}, and {model.source} has {_typed(other)}."
        if key == "model.vocab" and own < other:
            effect = "the loss is a little lower than Megatron-LM's" if model.checkpoint else "so are their tokens"
            findings.warn(key, f"{difference} The last {other - own:,} rows are left out, and {effect}.")
        elif key.startswith(_MAY_DIFFER) and own:
            findings.warn(key, f"{difference} Unless that is meant, leave it out.")
        else:
            findings.error(key, f"{difference} {'Leave it out' if own else f'Set {key}={_typed(other)}'}.")


def _typed(value: object) -> str:
    return str(bool(value)).lower() if value is None or isinstance(value, bool) else str(value).replace(" ", "")


def _check_hugging_face(spec: Spec, model: PretrainedModel, findings: Findings) -> None:
    if spec.init_from.load == "all":
        findings.error("init_from.load", f"{model.source} has no optimizer state and no step. Use load=weights.")
    window, longest = hf_config.sliding_window(model.config), model.config.get("max_position_embeddings")
    is_uniform = hf_config.family_in(model.config).sliding_layers(model.config) == model.config["num_hidden_layers"]
    if window and spec.model.seq > window and not (is_uniform and spec.megatron.get("window_size") == [window - 1, 0]):
        engine = f", or with Transformer Engine megatron.window_size=[{window - 1},0]" * is_uniform
        findings.error(
            "model.seq",
            f"model.seq={spec.model.seq} is beyond the sliding_window of {model.source}. Use at most {window}{engine}.",
        )
    elif longest and spec.model.seq > longest:
        findings.warn("model.seq", f"model.seq={spec.model.seq} is beyond the {longest} that the model was made for.")


def _check_megatron_lm(spec: Spec, directory: Path, findings: Findings) -> tuple[int, int] | None:
    from staffel.convert.hugging_face.hf_tensors import first_few
    from staffel.convert.megatron_lm.megatron_weights import TrainingState, open_weights

    checkpoint, args = open_weights(directory, spec), megatron_config.CommonState.read(directory).args
    if others := checkpoint.other_weights():
        raise InputError(f"a GPT model has no place for {first_few(others)}. Save the language model alone.")
    if megatron_config.has_unclear_rope_factor(args) and spec.model.rope_scaling.factor == 1:
        key, factor = "model.rope_scaling.factor", args["rope_scaling_factor"]
        findings.error(
            key,
            f"{directory} records rope_scaling_factor={factor}, but before megatron-core 0.21 pretrain_gpt.py ignored "
            f"that and took 8. Set {key} to the one that it was trained with.",
        )
    if not args:
        unchecked = "model.heads, rope_base and norm_eps cannot be checked"
        findings.warn("init_from.path", f"{directory} does not record its arguments, so {unchecked}.")
    if spec.init_from.load != "all":
        return None
    if spec.lora.rank:
        raise InputError("it has no adapters to go on with. Use init_from.load=weights.")
    (training := TrainingState.read(checkpoint, spec)).check_alignment()
    if spec.train.tokens:
        # Its steps may have had other batch sizes.
        spec.train.steps = training.step + batch_ramp.steps_between(spec, training.tokens, spec.train.tokens)
    if spec.train.steps <= training.step:
        findings.error(
            ("train.steps", "train.tokens"),
            f"the run ends at step {spec.train.steps}, and goes on from iteration {training.step}. "
            "Its length counts from Megatron-LM's start.",
        )
    for key, name in _OF_THE_TRAINING.items():
        if args.get(name) not in (None, _value(spec, key)):
            findings.warn(key, f"{key}={_value(spec, key)}, and Megatron-LM trained with {args[name]}.")
    if (betas := [args.get("adam_beta1"), args.get("adam_beta2")]) != spec.optim.betas and all(betas):
        findings.warn("optim.betas", f"optim.betas={spec.optim.betas}, and Megatron-LM trained with {betas}.")
    findings.warn(
        (),
        f"Staffel orders samples otherwise than Megatron-LM. Of the {training.samples:,} that it has read, "
        "some will come again before others have come once.",
    )
    if training.lr is not None and spec.train.steps > training.step:
        optim = dataclasses.replace(spec.optim, decay_steps=spec.optim.decay_steps or spec.train.steps)
        if not math.isclose(own := learning_rate(optim, training.step + 1), training.lr, rel_tol=_SAME_RATE):
            advice = "To go on smoothly, give optim the schedule, warm-up and decay_steps that it had."
            jump = f"the learning rate jumps from Megatron-LM's {training.lr:.3g} to {own:.3g}."
            findings.warn("optim", f"{jump} {advice}")
    return training.step, training.tokens


def _megatron_lm_files(spec: Spec, directory: Path) -> list[str]:
    from staffel.convert.megatron_lm.megatron_weights import TrainingState, open_weights

    checkpoint = open_weights(directory, spec)
    state = TrainingState.read(checkpoint, spec).keys() if spec.init_from.load == "all" else []
    names = {part.path.name for part in checkpoint.parts([*checkpoint.model_shapes(), *state])}
    names |= {megatron_config.METADATA, megatron_config.FORMAT, megatron_config.CommonState.read(directory).file}
    return sorted({*names, megatron_arguments.HARMLESS_ARGUMENTS_FILE})


def _hugging_face_files(spec: Spec, directory: Path) -> list[str]:
    from staffel.convert.hugging_face.hf_weights import HfWeights, weight_files
    from staffel.convert.hugging_face.tokenizer_files import MODEL_TOKENIZER_FILES

    HfWeights(directory, spec)
    return [model_files.CONFIG, *MODEL_TOKENIZER_FILES, *weight_files(directory)]


def _check_weights(spec: Spec, model: PretrainedModel, directory: Path) -> None:
    """Raise InputError if the run would start from other weights than transformers loads."""
    from staffel.convert import lora_adapters
    from staffel.convert.hugging_face.hf_weights import HfWeights

    if model_files.model_file(model.source, lora_adapters.CONFIG):
        raise InputError(
            f"it has an {lora_adapters.CONFIG}, so transformers adds an adapter to its weights. Merge that with PEFT's "
            "`merge_and_unload`. If it is merged already, name a copy of the model without that file."
        )
    HfWeights(directory, spec).require_all_used()


def _download(spec: Spec, model: PretrainedModel) -> Path:
    """Fetch one form of the weights into Hugging Face's cache, check them, and return their directory."""
    from staffel.convert.hugging_face.hf_weights import INDEX, WEIGHT_FILES, weight_files
    from staffel.convert.hugging_face.tokenizer_files import MODEL_TOKENIZER_FILES

    name = model.source
    with permissions.using_own_umask():
        config, *_ = (model_files.hub_file(name, file) for file in (model_files.CONFIG, *MODEL_TOKENIZER_FILES))
        has_weights = any(model_files.hub_file(name, file + it) for file in WEIGHT_FILES for it in (INDEX, ""))
        if not (config and has_weights and all(model_files.hub_file(name, it) for it in weight_files(config.parent))):
            raise InputError(f"the Hub has neither {' nor '.join(WEIGHT_FILES)} for it, whole or with all its shards.")
        # A LoRA run that has trained is only fetching its lost base again, which newer checks must not refuse.
        if not past_saves.checkpoint_evidence(Run(Path(spec.run_dir))):
            _check_weights(spec, model, config.parent)
    return config.parent
