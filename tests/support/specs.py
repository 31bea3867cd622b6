"""Loads and validates a spec from text, as `submit` does before it looks at any data."""

from pathlib import Path

import pytest

from staffel.errors import InputError
from staffel.models.training_rules import validate
from staffel.spec.findings import Findings
from staffel.spec.loading.load import load_spec


def load(text="", *overrides, extends="extends: tiny\n"):
    write("mine.yaml", text if isinstance(text, bytes) else extends + text)
    findings = Findings()
    spec, _ = load_spec(Path("mine.yaml").absolute(), overrides, findings)
    validate(spec, findings)
    findings.refuse_if_errors()
    return spec


def errors(*arguments, **options):
    with pytest.raises(InputError) as refusal:
        load(*arguments, **options)
    return str(refusal.value).splitlines()


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text if isinstance(text, bytes) else text.encode())
