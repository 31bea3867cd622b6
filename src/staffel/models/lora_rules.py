"""Checks the keys of low-rank adaptation."""

from collections.abc import Iterator

from staffel.models.families.registry import architecture_of
from staffel.models.lora import trained_architecture
from staffel.spec.findings import Findings, Keys
from staffel.spec.schema.lora import NF4_BLOCK, Lora
from staffel.spec.schema.trainer import Spec


def check_lora(spec: Spec, findings: Findings) -> None:
    """Refuse keys of `lora` that would have no effect."""
    if spec.lora.rank:
        return
    for name, default in vars(Lora()).items():
        if getattr(spec.lora, name) != default:
            findings.error(
                (f"lora.{name}", "lora.rank"),
                f"lora.{name} needs lora.rank, without which all weights train. Set lora.rank=16, or leave it out.",
            )


def check_lora_obstacles(spec: Spec, findings: Findings) -> None:
    for keys, text in _unsupported_settings(spec) if spec.lora.rank else ():
        findings.error(keys, text)
    if spec.lora.rank and findings.is_usable("model"):
        _check_matrices(spec, findings)


def _unsupported_settings(spec: Spec) -> Iterator[tuple[Keys, str]]:
    """Yield the keys and the message for each setting that LoRA does not work with."""
    train = spec.train
    unsupported = {
        "parallel.tensor": (spec.parallel.tensor > 1, "Use 1, and parallel.pipeline or lora.base to save memory."),
        "train.precision": (train.precision == "fp8", "Use bf16."),
        "train.kernels": (train.kernels == "transformer_engine", "Use auto, which takes torch."),
    }
    for key, (is_set, remedy) in unsupported.items():
        if is_set:
            section, name = key.split(".")
            yield (key, "lora.rank"), f"LoRA does not work with {key}={getattr(getattr(spec, section), name)}. {remedy}"
    for name in ("attention_output_gate", "window_size", "fp8"):
        if spec.megatron.get(name):
            yield (f"megatron.{name}", "lora.rank"), f"LoRA does not work with megatron.{name}. Leave it out."


def _check_matrices(spec: Spec, findings: Findings) -> None:
    if not trained_architecture(spec).weights:
        advice = "Use q,v, or leave it out for all."
        findings.error("lora.targets", f"lora.targets names none of this model's matrices. {advice}")
    widths = (matrix.shape[1] for matrix in architecture_of(spec).layer_matrices if matrix.is_linear)
    odd_width = next((width for width in widths if width % NF4_BLOCK), None)
    if spec.lora.base == "4bit" and odd_width:
        text = f"lora.base=4bit needs widths that {NF4_BLOCK} divides, not {odd_width}. Use 8bit."
        findings.error(("lora.base", "model"), text)
