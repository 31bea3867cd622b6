"""What `$` means in a spec, expressed as OmegaConf interpolations.

$NAME, ${NAME}       a shell variable, read at submit
${model.seq}         another key
${node:NAME}         a shell variable, read when the job starts
${at_most_gpus:N}    N, or the site's GPUs a node where it has some but fewer
\\$                   a dollar sign
"""

import getpass
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from omegaconf import Container, DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException

from staffel.spec.loading.spec_text import MOST_CHARACTERS
from staffel.spec.notation import parse_count
from staffel.spec.schema.keys import keys_of
from staffel.spec.schema.trainer import Spec

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
NODE_VARIABLE = re.compile(rf"\$\{{node:({NAME})\}}")
UNSET = "/unset/"
_SPECIAL = re.compile(rf"\\\$|\\|\$\{{({NAME})\}}|\$({NAME})")
MOST_STEPS = 256
# `oc.coerce` imports any module that it is told to, and `oc.create` reads YAML without our limits.
_WITHHELD = ("oc.coerce", "oc.create", "oc.deprecated")


@dataclass
class Resolution:
    """What resolving one key has met."""

    unset: list[str] = field(default_factory=list)  # Variables, also empty ones.
    steps: int = 0
    is_too_large: bool = False

    def restart(self) -> None:
        self.unset, self.steps = [], 0


def as_interpolation(text: str) -> str:
    """Translate text as typed into OmegaConf's syntax."""

    def translate(match: re.Match[str]) -> str:
        if match[1] in keys_of(Spec):
            return match[0]
        name = match[1] or match[2]
        return f"${{shell:'{name}'}}" if name else verbatim(match[0][-1])

    return _SPECIAL.sub(translate, text)


def verbatim(text: str) -> str:
    """An interpolation that gives exactly `text`. It spares us OmegaConf's rules for backslashes."""
    return f"${{verbatim:x{os.fsencode(text).hex()}}}" if re.search(r"[$\\?]", text) else text


def verbatim_within(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: verbatim_within(child) for name, child in value.items()}
    if isinstance(value, list):
        return [verbatim_within(entry) for entry in value]
    return verbatim(value) if isinstance(value, str) else value


def resolve_alone(text: str) -> str:
    """Resolve a value that is needed before the other keys are known. If that fails, the text stays as it is."""
    with resolvers(), suppress(OmegaConfBaseException, RecursionError):
        return str(OmegaConf.create({"value": text}).value)
    return text


@contextmanager
def resolvers() -> Iterator[Resolution]:
    """Define our interpolations."""
    resolution = Resolution()

    def shell(name: str) -> str:
        # Batch jobs and containers often lack USER.
        value = getpass.getuser() if name == "USER" else os.environ.get(name)
        if not value:
            resolution.unset.append(name)
        return UNSET + name if value is None else value

    def at_most_gpus(wanted: Any, *, _root_: DictConfig) -> int:
        count = parse_count(str(wanted))
        return min(count, parse_count(str(_root_.site.node.gpus or 0)) or count)

    def withheld(*_: Any) -> str:
        raise ValueError(f"{', '.join(_WITHHELD)} do not work in a spec")

    ours = {
        **dict.fromkeys(_WITHHELD, withheld),
        "shell": lambda name: shell(str(name)),
        "verbatim": lambda digits: os.fsdecode(bytes.fromhex(digits[1:])),
        "node": lambda name: f"${{node:{name}}}",
        "at_most_gpus": at_most_gpus,
    }
    for name, resolver in ours.items():
        OmegaConf.register_resolver(name, resolver, replace=True)  # type: ignore[arg-type]
    try:
        with _bounded(resolution):
            yield resolution
    finally:
        for name in ours:
            OmegaConf.clear_resolver(name)


@contextmanager
def _bounded(resolution: Resolution) -> Iterator[None]:
    """Thirty keys that each name the last one twice would fill the memory, and OmegaConf has no limit or hook."""
    original = Container.resolve_parse_tree

    def counted(*arguments: Any, **options: Any) -> Any:
        resolution.steps += 1
        if resolution.steps <= MOST_STEPS:
            value = original(*arguments, **options)
            if not isinstance(value, str) or len(value) <= MOST_CHARACTERS:
                return value
        resolution.is_too_large = True
        raise InterpolationResolutionError("it is too large")

    Container.resolve_parse_tree = counted  # type: ignore[method-assign]
    try:
        yield
    finally:
        Container.resolve_parse_tree = original  # type: ignore[method-assign]
