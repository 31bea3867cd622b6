"""Continues a prompt from a run's checkpoint, through a temporary export."""

import math
import random
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from staffel.bundled.extras import ensure_extra
from staffel.convert.average import chosen_steps, holding_all
from staffel.convert.checkpoint.arrays import DTYPES, WEIGHT_DTYPES
from staffel.convert.export import checkpoint_at, writing_submission
from staffel.convert.hugging_face.tokenizer_files import NO_TOKENIZER_ADVICE
from staffel.data.chat.conversations import is_unicode
from staffel.data.corpus.datasets import stored_datasets
from staffel.errors import InputError
from staffel.models.families.registry import export_family
from staffel.models.parameters import total_parameters
from staffel.run.directory import Run
from staffel.run.frozen_plugins import spec_for_the_weights
from staffel.spec.notation import format_bytes
from staffel.spec.plugins.tracebacks import blaming_plugins
from staffel.spec.schema.trainer import Spec
from staffel.submit.existing_run.exporting import ExportOptions, export_checkpoint
from staffel.submit.proposal import Listener
from staffel.system import memory, permissions
from staffel.workloads.megatron.tokens.weights_tokenizer import learnt_tokens

MAX_TOKENS = 100
_SEEDS = 1 << 32
# Beside the weights, transformers needs a share of them while it loads, and the libraries need a fixed amount.
_LOADING_FACTOR, _LIBRARIES_BYTES = 1.2, 1 << 30


@dataclass(frozen=True)
class GenerateOptions:
    """The options of `staffel generate`."""

    step: int | None = None
    average: str | None = None
    max_tokens: int = MAX_TOKENS
    temperature: float = 0.0
    seed: int | None = None
    chat: bool | None = None  # None means: if the run has trained on chats alone.
    tokenizer: str | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, int | float) and 0 <= self.temperature < math.inf):
            raise InputError(f"--temperature takes a number from 0 up, such as 0.7, and not {self.temperature!r}.")
        if self.seed is not None and not 0 <= self.seed < _SEEDS:
            raise InputError(f"--seed takes a whole number from 0 to {_SEEDS - 1}.")


@blaming_plugins()
def generate(run: Run, prompt: str, options: GenerateOptions, listener: Listener) -> dict[str, Any]:
    """Continue the prompt, and return the content of `--json`."""
    run.require_trainer("generating text")
    if not is_unicode(prompt):
        raise InputError("The prompt is not valid UTF-8. Convert it, for example with iconv.")
    steps = chosen_steps(run, options.step, options.average)
    with holding_all(run, steps), tempfile.TemporaryDirectory(prefix="staffel-") as temporary:
        submission = writing_submission(run, checkpoint_at(run, steps[-1]))
        spec = spec_for_the_weights(submission)
        export_family(spec)
        _require_room(spec, Path(temporary))
        _require_transformers()
        _export(run, spec, steps, options.tokenizer, model_dir := Path(temporary, "model"), listener)
        # This is imported last, since importing torch takes seconds, and a refusal should not.
        from staffel.convert.hugging_face.generation import Prompt, continue_prompt

        are_chats = [dataset.has_examples for dataset in stored_datasets(submission) if dataset.weight is not None]
        is_chat = all(are_chats) if options.chat is None else options.chat
        reads_special_tokens = is_chat or any(are_chats) or learnt_tokens(submission, options.tokenizer).special_tokens
        seed = random.randrange(_SEEDS) if options.seed is None else options.seed
        given = Prompt(prompt, is_chat, reads_special_tokens, spec.data.eod)
        continuation = continue_prompt(model_dir, given, options.max_tokens, options.temperature, seed)
    if continuation.finish_reason == "context":
        listener.warn(f"The text ends after {len(continuation.ids):,} tokens, where the model's context is full.")
    weights = {"step": steps[-1], "average": list(steps) if steps[1:] else None}
    return weights | {"chat": is_chat, "seed": seed if options.temperature else None} | vars(continuation)


def _export(
    run: Run, spec: Spec, steps: Sequence[int], tokenizer: str | None, target: Path, listener: Listener
) -> None:
    """Export these steps as a whole model, and print only warnings and the progress."""
    step, average = (None, ",".join(map(str, steps))) if steps[1:] else (steps[0], None)
    options = ExportOptions(step, average, adapter=False if spec.lora.rank else None, tokenizer=tokenizer)
    try:
        export_checkpoint(run, target, options, Listener(warn=listener.warn, progress=listener.progress))
    except InputError as error:
        raise InputError(str(error).replace(NO_TOKENIZER_ADVICE, "Name it with --tokenizer.")) from None


def _require_room(spec: Spec, temporary: Path) -> None:
    """Raise InputError unless this machine has the memory for the model, and the disk space for its export."""
    weights_bytes = total_parameters(spec) * DTYPES[WEIGHT_DTYPES[spec.train.precision]].itemsize
    needed_bytes = int(weights_bytes * _LOADING_FACTOR) + _LIBRARIES_BYTES
    if needed_bytes > (available_bytes := memory.available_bytes()):
        raise InputError(
            f"{spec.name} needs about {format_bytes(needed_bytes)} of memory, and {format_bytes(available_bytes)} "
            f"are available here. Start this command with `srun --mem={math.ceil(needed_bytes / 2**30) + 1}G`, or "
            "use `staffel export`, which needs little memory, and serve the export from GPUs."
        )
    if weights_bytes > (free_bytes := shutil.disk_usage(temporary).free):
        raise InputError(
            f"The temporary export of {spec.name} needs {format_bytes(weights_bytes)}, and {temporary.parent} has "
            f"{format_bytes(free_bytes)} free. Set TMPDIR to a larger place."
        )


def _require_transformers() -> None:
    with permissions.using_own_umask():
        if not all(ensure_extra("hf", module=module) for module in ("transformers", "torch")):
            raise InputError("Generating text needs torch and transformers. Install Staffel with its `hf` extra.")
