"""Refuses a Megatron-LM checkpoint with an argument that is neither read nor known to be harmless."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from staffel.bundled import CONFIGS
from staffel.convert.megatron_lm.megatron_config import READ, AttachedObject
from staffel.data.model_files import local_file
from staffel.errors import InputError
from staffel.spec.loading.text_files import read_text, truncated
from staffel.spec.loading.yaml_documents import FAST_YAML_LOADER

# An optional file in a checkpoint, in which the user lists a Megatron-LM fork's arguments that do not affect the model.
HARMLESS_ARGUMENTS_FILE = "harmless_arguments.txt"
_MOST_NAMED = 40


def require_known_arguments(args: Mapping[str, Any], directory: Path) -> None:
    """Raise InputError if an argument is set that may change what the weights compute, and that Staffel ignores."""
    if faults := list(_unclear_activations(args)):
        raise InputError(f"it was trained with {', '.join(faults)}, which Staffel does not support.")
    table = yaml.load((CONFIGS / "megatron_arguments.yaml").read_bytes(), FAST_YAML_LOADER)
    vouched = read_text(path).split() if (path := local_file(directory, HARMLESS_ARGUMENTS_FILE)) else []
    known, prefixes = {*READ, *table["names"].split(), *vouched}, tuple(table["prefixes"].split())
    given = (name for name, value in args.items() if value and not isinstance(value, AttachedObject))
    unknown = [name for name in given if name not in known and isinstance(name, str) and not name.startswith(prefixes)]
    if unknown:
        named = ", ".join(truncated(f"{name}={args[name]}") for name in unknown[:_MOST_NAMED])
        raise InputError(
            f"it was trained with {named}{' and more' * (len(unknown) > _MOST_NAMED)}, which may change what the "
            "model computes, and which the trainer would not follow. If you know that an argument does not, "
            f"write its name on a line of {directory / HARMLESS_ARGUMENTS_FILE}."
        )


def _unclear_activations(args: Mapping[str, Any]) -> Iterator[str]:
    if not args.get("swiglu") and args.get("use_te_activation_func"):
        yield "use_te_activation_func, whose GELU is the tanh form"
    if args.get("swiglu") and args.get("bias_swiglu_fusion") and args.get("activation_func_clamp_value"):
        yield "both activation_func_clamp_value and bias_swiglu_fusion, whose kernel clamps only in some releases"
