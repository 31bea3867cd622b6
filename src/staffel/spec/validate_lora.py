"""Checks the keys of low-rank adaptation."""

from staffel.spec.findings import Findings
from staffel.spec.schema import Spec


def check_lora(spec: Spec, findings: Findings) -> None:
    if spec.lora.rank:
        findings.error("lora.rank", "LoRA is not built yet.")
