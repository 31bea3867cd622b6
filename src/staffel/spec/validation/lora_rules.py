"""Checks the keys of low-rank adaptation."""

from collections.abc import Iterator

from staffel.spec.findings import Findings, Keys
from staffel.spec.schema.lora import NF4_BLOCK, Lora
from staffel.spec.schema.trainer import Spec


def check_lora(spec: Spec, findings: Findings) -> None:
    if spec.lora.rank:
        return
    for name, default in vars(Lora()).items():
        if getattr(spec.lora, name) != default:
            findings.error(
                (f"lora.{name}", "lora.rank"),
                f"lora.{name} needs lora.rank, without which all weights train. Set lora.rank=16, or leave it out.",
            )


def check_lora_obstacles(spec: Spec, findings: Findings) -> None:
    for keys, text in _obstacles(spec) if spec.lora.rank else ():
        findings.error(keys, text)


def _obstacles(spec: Spec) -> Iterator[tuple[Keys, str]]:
    """What keeps this spec from training its adapters."""
    model, train, lora = spec.model, spec.train, spec.lora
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
    if not set(lora.targets) - ({"gate"} if model.activation == "gelu" else set()):
        yield "lora.targets", "lora.targets names none of this model's matrices. Use q,v, or leave it out for all."
    widths = (model.hidden, model.ffn, model.heads * model.head_dim)
    if lora.base == "4bit" and (odd := next((width for width in widths if width % NF4_BLOCK), None)):
        yield ("lora.base", "model"), f"lora.base=4bit needs widths that {NF4_BLOCK} divides, not {odd}. Use 8bit."
