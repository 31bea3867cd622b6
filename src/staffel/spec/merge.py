"""Applies assignments in order with OmegaConf, and then gives every value the type that the schema names."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from staffel.spec import kinds, notation
from staffel.spec.findings import Findings, either
from staffel.spec.reader import Assignment
from staffel.spec.schema import Spec
from staffel.spec.variables import NODE_VARIABLE, UNSET, resolvers

_RIVALS = {("train", "steps"), ("train", "tokens"), ("train", "epochs")}
_BOUNDS = {"least": (operator.ge, "at least"), "above": (operator.gt, "above"), "below": (operator.lt, "below")}
_UNUSABLE = object()


def merge(assignments: Iterable[Assignment], findings: Findings) -> Spec:
    config = OmegaConf.create(_defaults(Spec))
    with resolvers() as unset:
        for assignment in assignments:
            _assign(config, assignment, findings)
        has_run_dir = OmegaConf.is_interpolation(config, "run_dir") or bool(config.get("run_dir"))
        return _Typing(findings, unset, has_run_dir=has_run_dir).section(Spec, config, "")


def _defaults(kind: Any) -> dict[str, Any]:
    """The defaults, so that `${...}` can refer to them."""
    values = {}
    for field in dataclasses.fields(kind):
        child = kinds.keys_of(kind)[field.name]
        if kinds.is_section(child):
            values[field.name] = _defaults(child)
        elif not (field.metadata["required"] or field.metadata["derived"]):
            values[field.name] = getattr(kind(), field.name)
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
    except OmegaConfBaseException as error:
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
    return int(name) if name.isdecimal() and int(name) < len(entries) else None


def _unresolved(key: str, error: Exception) -> str:
    return f"{key} cannot be resolved: {str(error).splitlines()[0].rstrip('.')}. For a plain dollar sign, write \\$."


class _Typing:
    """Turns the merged text into the schema's dataclasses. A bad value is reported, and the default stays."""

    def __init__(self, findings: Findings, unset: list[str], *, has_run_dir: bool) -> None:
        self._findings = findings
        self._unset = unset
        self._unused = {"site.scratch"} if has_run_dir else set()

    def section(self, kind: Any, node: DictConfig, prefix: str) -> Any:
        values = {}
        for field in dataclasses.fields(kind):
            key = prefix + field.name
            value = self._child(
                kinds.keys_of(kind)[field.name], node, field.name, key, field.metadata.get("bounds", {})
            )
            if value is None and field.metadata["required"]:
                self._findings.reject(key, f"{key} is not set. It means: {field.metadata['doc']}")
            if value is not None and value is not _UNUSABLE:
                values[field.name] = value
            elif field.metadata["required"] and kinds.keys_of(kind)[field.name] is not int:
                values[field.name] = ""
        return kind(**values)

    def _child(self, kind: Any, parent: Any, name: str | int, key: str, bounds: Mapping[str, float]) -> Any:
        self._unset.clear()
        try:
            value = parent[name] if isinstance(name, int) or name in parent.keys() else None  # noqa: SIM118
        except MissingMandatoryValue:
            return self._reject(key, f"{key} is left open as ???. Give it a value.")
        except (OmegaConfBaseException, RecursionError) as error:
            return self._reject(key, _unresolved(key, error))
        if self._unset and key not in self._unused and not self._may_be_empty(key, value):
            names = " and ".join(f"${name}" for name in self._unset)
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
        if isinstance(value, DictConfig) and kinds.is_section(kind):
            return self.section(kind, value, key + ".")
        if isinstance(value, DictConfig) and kinds.is_mapping(kind):
            child = kinds.child_kind(kind, "")
            values = {name: self._child(child, value, str(name), f"{key}.{name!s}", bounds) for name in value}
            return {name: each for name, each in values.items() if each is not _UNUSABLE}
        entry = kinds.entry_kind(kind)
        if isinstance(value, ListConfig) and entry:
            entry = kind if kind is kinds.Untyped else entry
            entries = [self._child(entry, value, index, f"{key}.{index}", bounds) for index in range(len(value))]
            if None in entries:
                return self._reject(key, f"{key} has an empty entry. Remove it.")
            return _UNUSABLE if _UNUSABLE in entries else entries
        if OmegaConf.is_config(value) or kinds.is_mapping(kind) or kinds.is_section(entry):
            return self._reject(key, f"{key} takes {'a list, as [a, b]' if entry else 'another kind of value'}.")
        text = str(value)
        if NODE_VARIABLE.search(text) and not f"{key}.".startswith(("env.", "site.env.", "site.node.disk.")):
            return self._reject(key, f"{key} is needed at submit, so it cannot use ${{node:...}}. Only env can.")
        try:
            return _parse(kind, text, bounds)
        except ValueError as error:
            return self._reject(key, f"{key}={text} {error}.")

    def _reject(self, key: str, text: str) -> object:
        self._findings.reject(key, text)
        return _UNUSABLE


def _parse(kind: Any, text: str, bounds: Mapping[str, float]) -> Any:
    """Take the first member of a union that fits. If none does, the first one's complaint stands."""
    first, *others = kinds.options(kind)
    for option in [first, *others] if others else []:
        with suppress(ValueError):
            return _parse(option, text, bounds)
    if get_origin(first) is list:
        (entry,) = get_args(first)
        return [text] if entry is kinds.Shell else [_parse(entry, part, bounds) for part in notation.split_commas(text)]
    if get_origin(first) is Literal:
        choices = {each.replace("-", "_"): each for each in get_args(first)}
        if not (choice := choices.get(text.strip().lower().replace("-", "_"))):
            raise ValueError(f"is not a choice. Use {either([*get_args(first), *(['a list'] if others else [])])}")
        return choice
    value = _PARSERS[first](text)
    for name, bound in bounds.items():
        holds, words = _BOUNDS[name]
        if not holds(value, bound):
            raise ValueError(f"must be {words} {bound}")
    return value


def _path(text: str) -> str:
    try:
        return str(Path(text).expanduser().absolute()) if text else ""
    except RuntimeError:
        raise ValueError("starts with the home of an unknown user") from None


def _guess(text: str) -> object:
    if text.lower() in ("true", "yes", "on", "false", "no", "off"):
        return notation.parse_switch(text)
    for parser in (int, notation.parse_number):
        with suppress(ValueError):
            return parser(text)
    return text


_PARSERS: dict[Any, Callable[[str], Any]] = {
    int: notation.parse_count,
    float: notation.parse_number,
    bool: notation.parse_switch,
    str: str,
    kinds.Shell: str,
    kinds.PathText: _path,
    kinds.Untyped: _guess,
    kinds.Duration: lambda text: notation.format_seconds(notation.parse_seconds(text)),
    kinds.IndexList: lambda text: notation.format_indices(notation.parse_indices(text)),
}
