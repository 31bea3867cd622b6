"""Checks the keys of low-rank adaptation."""

from staffel.models.families.registry import architecture_of
from staffel.models.lora import trained_architecture
from staffel.spec.findings import Findings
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
    """Refuse the settings that LoRA does not work with."""
    if not spec.lora.rank:
        return

    def refuse(setting: str, remedy: str) -> None:
        findings.error((setting.partition("=")[0], "lora.rank"), f"LoRA does not work with {setting}. {remedy}")

    if spec.parallel.tensor > 1:
        refuse(f"parallel.tensor={spec.parallel.tensor}", "Use 1, and parallel.pipeline or lora.base to save memory.")
    if spec.train.precision == "fp8":
        refuse("train.precision=fp8", "Use bf16.")
    if spec.train.kernels == "transformer_engine":
        refuse("train.kernels=transformer_engine", "Use auto, which takes torch.")
    for name in filter(spec.megatron.get, ("attention_output_gate", "window_size", "fp8")):
        refuse(f"megatron.{name}", "Leave it out.")
    if findings.is_usable("model"):
        _check_matrices(spec, findings)


def _check_matrices(spec: Spec, findings: Findings) -> None:
    if not trained_architecture(spec).weights:
        advice = "Use q,v, or leave it out for all."
        findings.error("lora.targets", f"lora.targets names none of this model's matrices. {advice}")
    widths = (matrix.shape[1] for matrix in architecture_of(spec).layer_matrices if matrix.is_linear)
    odd_width = next((width for width in widths if width % NF4_BLOCK), None)
    if spec.lora.base == "4bit" and odd_width:
        text = f"lora.base=4bit needs widths that {NF4_BLOCK} divides, not {odd_width}. Use 8bit."
        findings.error(("lora.base", "model"), text)
