"""Applies assignments in order with OmegaConf, and then gives every value the type that the schema names."""

import dataclasses
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from staffel.errors import InputError
from staffel.spec import notation
from staffel.spec.findings import Findings, either
from staffel.spec.loading.reader import Assignment
from staffel.spec.loading.spec_text import MOST_CHARACTERS, NO_TEXT, clipped, culprit
from staffel.spec.loading.variables import MOST_STEPS, NODE_VARIABLE, UNSET, Resolution, resolvers
from staffel.spec.loading.yaml_nodes import MOST_NODES
from staffel.spec.schema import keys
from staffel.spec.schema.trainer import Spec

_RIVALS = {("train", "steps"), ("train", "tokens"), ("train", "epochs")}
_BOUNDS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "most": (operator.le, "at most"),
    "below": (operator.lt, "below"),
}
# With the keys that nobody sets.
_MOST_VALUES = 2 * MOST_NODES
_UNUSABLE = object()


def merge(assignments: Iterable[Assignment], findings: Findings) -> Spec:
    config = OmegaConf.create(_defaults(Spec))
    with resolvers() as resolution:
        for assignment in assignments:
            resolution.restart()
            _assign(config, assignment, findings)
        has_run_dir = OmegaConf.is_interpolation(config, "run_dir") or bool(config.get("run_dir"))
        return _Typing(findings, resolution, has_run_dir=has_run_dir).section(Spec, config, "")


def _defaults(kind: Any) -> dict[str, Any]:
    """The defaults, so that `${...}` can refer to them."""
    values, blank = {}, kind()
    for field in dataclasses.fields(kind):
        child = keys.keys_of(kind)[field.name]
        if keys.is_section(child):
            values[field.name] = _defaults(child)
        elif not (field.metadata["required"] or field.metadata["derived"]):
            values[field.name] = getattr(blank, field.name)
    return values


def _assign(config: DictConfig, assignment: Assignment, findings: Findings) -> None:
    node: Any = config
    path: list[str] = []
    key = assignment.key
    try:
        for depth, part in enumerate(assignment.path, 1):
            index = _entry(node, part) if isinstance(node, ListConfig) else part
            if index is None or not OmegaConf.is_config(node):
                findings.error_at(assignment.place, f"{'.'.join(path)} has no entry {part}. Set the whole list.")
                return
            path.append(str(index))
            if depth == len(assignment.path):
                node[index] = assignment.value
                break
            if isinstance(node, DictConfig):
                node.setdefault(index, {})
            node = node[index]
    except (OmegaConfBaseException, RecursionError) as error:
        findings.error_at(assignment.place, _unresolved(key, error))
        findings.discard(key)
        return
    findings.locate(".".join(path), assignment.place)
    for inner, place in assignment.inner_places:
        findings.locate(".".join((*path, *inner[len(path) :])), place)
    if assignment.path in _RIVALS and assignment.value is not None:
        for _, rival in _RIVALS - {assignment.path}:
            config.train[rival] = None


def _entry(entries: ListConfig, name: str) -> int | None:
    names = [entry.get("name") if isinstance(entry, DictConfig) else None for entry in entries]
    if name in names:
        return names.index(name)
    return next((index for index in range(len(entries)) if str(index) == name), None)


def _unresolved(key: str, error: Exception) -> str:
    if isinstance(error, RecursionError) or "RecursionError" in str(error):
        return f"{key} cannot be resolved: its ${{...}} are nested too deeply. Write the value out."
    reason = clipped(str(error).partition("\n")[0].rstrip("."))
    return f"{key} cannot be resolved: {reason}. For a plain dollar sign, write \\$."


class _Typing:
    """Turns the merged text into the schema's dataclasses. A bad value is reported, and the default stays."""

    def __init__(self, findings: Findings, resolution: Resolution, *, has_run_dir: bool) -> None:
        self._findings = findings
        self._resolution = resolution
        self._values = 0
        self._unused = {"site.scratch"} if has_run_dir else set()

    def section(self, kind: Any, node: DictConfig, prefix: str) -> Any:
        values = {}
        for field in dataclasses.fields(kind):
            key = prefix + field.name
            value = self._child(keys.keys_of(kind)[field.name], node, field.name, key, field.metadata.get("bounds", {}))
            if value is None and field.metadata["required"]:
                self._findings.reject(key, f"{key} is not set. It means: {field.metadata['doc']}")
            if value is not None and value is not _UNUSABLE:
                values[field.name] = value
            elif field.metadata["required"] and keys.keys_of(kind)[field.name] is not int:
                values[field.name] = ""
        return kind(**values)

    def _child(self, kind: Any, parent: Any, name: str | int, key: str, bounds: Mapping[str, float]) -> Any:
        self._resolution.restart()
        self._values += 1
        if self._values > _MOST_VALUES:
            self._give_up(key, f"{key} takes the spec past {_MOST_VALUES:,} values. Name many files by a glob.")
        try:
            value = parent[name] if isinstance(name, int) or name in parent.keys() else None  # noqa: SIM118
        except MissingMandatoryValue:
            return self._reject(key, f"{key} is left open as ???. Give it a value.")
        except (OmegaConfBaseException, RecursionError) as error:
            if self._resolution.is_too_large:
                limits = f"{MOST_STEPS} references, or gives more than {MOST_CHARACTERS:,} characters"
                self._give_up(key, f"{key} goes through more than {limits}. Write the value out.")
            return self._reject(key, _unresolved(key, error))
        if self._resolution.unset and key not in self._unused and not self._may_be_empty(key, value):
            names = " and ".join(f"${name}" for name in dict.fromkeys(self._resolution.unset))
            self._findings.absent(
                key, f"{key} uses {names}, which is not set. Export it, or write \\$ for a plain dollar sign."
            )
            if not self._findings.dry_run:
                self._findings.discard(key)
        return self._convert(kind, value, key, bounds)

    @staticmethod
    def _may_be_empty(key: str, value: object) -> bool:
        return key.startswith("env.") and UNSET not in str(value)

    def _convert(self, kind: Any, value: Any, key: str, bounds: Mapping[str, float]) -> Any:
        if value is None:
            return None
        if isinstance(value, DictConfig) and keys.is_section(kind):
            return self.section(kind, value, key + ".")
        if isinstance(value, DictConfig) and keys.is_mapping(kind):
            child = keys.child_kind(kind, "")
            values = {name: self._child(child, value, str(name), f"{key}.{name!s}", bounds) for name in value}
            return {name: each for name, each in values.items() if each is not _UNUSABLE}
        entry = keys.entry_kind(kind)
        if isinstance(value, ListConfig) and entry:
            entry = keys.Guessed if kind is keys.Untyped else entry
            entries = [self._child(entry, value, index, f"{key}.{index}", bounds) for index in range(len(value))]
            if None in entries:
                return self._reject(key, f"{key} has an empty entry. Remove it.")
            return _UNUSABLE if _UNUSABLE in entries else entries
        if OmegaConf.is_config(value) or keys.is_mapping(kind) or keys.is_section(entry):
            return self._reject(key, f"{key} takes {'a list, as [a, b]' if entry else 'another kind of value'}.")
        if NO_TEXT.search(text := str(value)):
            return self._reject(key, f"{key} takes in bytes that are not UTF-8 text. Check the variables that it uses.")
        if NODE_VARIABLE.search(text) and not f"{key}.".startswith(("env.", "site.env.", "site.node.disk.")):
            return self._reject(key, f"{key} is needed at submit, so it cannot use ${{node:...}}. Only env can.")
        try:
            return _parse(kind, text, bounds)
        except ValueError as error:
            return self._reject(key, f"{key}={clipped(text)} {error}.{culprit(text)}")

    def _reject(self, key: str, text: str) -> object:
        self._findings.reject(key, text)
        return _UNUSABLE

    def _give_up(self, key: str, text: str) -> NoReturn:
        self._findings.error(key, text)
        raise InputError("\n".join(self._findings.errors) or text)


def _parse(kind: Any, text: str, bounds: Mapping[str, float]) -> Any:
    """Take the first member of a union that fits. If none does, the first one's complaint stands."""
    first, *others = keys.options(kind)
    for option in [first, *others] if others else []:
        with suppress(ValueError):
            return _parse(option, text, bounds)
    if get_origin(first) is list:
        (entry,) = get_args(first)
        return [text] if entry is keys.Shell else [_parse(entry, part, bounds) for part in notation.split_commas(text)]
    if get_origin(first) is Literal:
        choices = {each.replace("-", "_"): each for each in get_args(first)}
        if not (choice := choices.get(text.strip().lower().replace("-", "_"))):
            raise ValueError(f"is not a choice. Use {either([*get_args(first), *(['a list'] if others else [])])}")
        return choice
    value = _PARSERS[first](text)
    for name, bound in bounds.items():
        holds, words = _BOUNDS[name]
        if not holds(value, bound):
            raise ValueError(f"must be {words} {bound:,}")
    return value


def _path(text: str) -> str:
    try:
        return str(Path(text).expanduser().absolute()) if text else ""
    except (RuntimeError, ValueError):
        raise ValueError("starts with the home of an unknown user") from None


def _guess(text: str) -> object:
    if text.lower() in ("true", "yes", "on", "false", "no", "off"):
        return notation.parse_switch(text)
    if re.fullmatch(r"[+-]?\d(_?\d){0,17}", text.strip(), re.ASCII):
        return int(text)
    with suppress(ValueError):
        return notation.parse_number(text)
    return text


_PARSERS: dict[Any, Callable[[str], Any]] = {
    int: notation.parse_count,
    float: notation.parse_number,
    bool: notation.parse_switch,
    str: str,
    keys.Shell: str,
    keys.PathText: _path,
    keys.Untyped: _guess,
    keys.Guessed: _guess,
    keys.Duration: lambda text: notation.format_seconds(notation.parse_seconds(text)),
    keys.IndexList: lambda text: notation.format_indices(notation.parse_indices(text)),
}
