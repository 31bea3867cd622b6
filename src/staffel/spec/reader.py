"""Reads YAML files and `key=value` overrides into assignments.

Scalars stay text here. YAML's own guesses (24:00:00 is 86400, off is False) never happen: the schema decides later.
"""

import codecs
import functools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from staffel.bundled import CONFIGS
from staffel.errors import InputError
from staffel.spec import kinds
from staffel.spec.findings import Findings, either, nearest, shown
from staffel.spec.schema import Spec
from staffel.spec.variables import as_interpolation, verbatim

KeyPath = tuple[str, ...]
FAST_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULL = "tag:yaml.org,2002:null"
_TEXT = "tag:yaml.org,2002:str"
_MERGE = "tag:yaml.org,2002:merge"
_MOST_BYTES = 4 << 20


@dataclass(frozen=True)
class Assignment:
    """One key set to a scalar or a whole list. `inner_places` locates the keys inside that list."""

    path: KeyPath
    value: Any
    place: str
    inner_places: tuple[tuple[KeyPath, str], ...] = ()

    @property
    def key(self) -> str:
        return ".".join(self.path)


class Document:
    """One YAML file, or one override's value, read against the schema."""

    def __init__(self, source: str, root: yaml.Node | None, findings: Findings, *, has_lines: bool = True) -> None:
        self.source = source
        self.root = root
        self.findings = findings
        self._has_lines = has_lines

    @classmethod
    def open(cls, path: Path, findings: Findings) -> "Document":
        source = shown(path)
        root = _compose(_read_text(path, source), source, is_bundled=path.is_relative_to(CONFIGS))
        if root is not None and root.tag != _NULL and not isinstance(root, yaml.MappingNode):
            raise InputError(f"{source}:{root.start_mark.line + 1}: expected `key: value` lines.")
        return cls(source, root, findings)

    def place(self, node: yaml.Node) -> str:
        return f"{self.source}:{node.start_mark.line + 1}" if self._has_lines else self.source

    def entries(self, node: yaml.Node | None) -> Iterator[tuple[str, yaml.Node, str]]:
        """A mapping's names, values and places. A repeated name is an error."""
        seen: dict[str, str] = {}
        for name, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if name.tag == _MERGE:
                for parent in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    if parent is not node:
                        yield from self.entries(parent)
            elif not isinstance(name, yaml.ScalarNode):
                self.findings.error_at(self.place(name), "a key must be a plain word.")
            elif name.value in seen:
                self.findings.error_at(
                    self.place(name), f"{name.value} is set already, at {seen[name.value]}. Keep one."
                )
            else:
                seen[name.value] = self.place(name)
                yield name.value, value, self.place(name)

    def take(self, name: str) -> yaml.Node | None:
        """Remove a top-level key that is no part of the schema, and return its value."""
        value = next((value for known, value, _ in self.entries(self.root) if known == name), None)
        if value is not None and self.root is not None:
            self.root.value = [pair for pair in self.root.value if pair[0].value != name]
        return value

    def assignments(self, node: yaml.Node | None, kind: Any, path: KeyPath = (), place: str = "") -> list[Assignment]:
        if node is None:
            return []
        place = place or self.place(node)
        if kinds.is_mapping(kind):
            return self._mapping(node, kind, path, place)
        if isinstance(node, yaml.ScalarNode):
            return [Assignment(path, self._text(node, kind), place)]
        if isinstance(node, yaml.SequenceNode) and (entry := kinds.entry_kind(kind)):
            return [self._list(node, entry, path, place)]
        wanted = "a list, with a dash before each entry" if kinds.entry_kind(kind) else "a single value"
        self._misshapen(path, place, f"{wanted}. Put text with `: ` or brackets in quotes")
        return []

    def _mapping(self, node: yaml.Node, kind: Any, path: KeyPath, place: str) -> list[Assignment]:
        if node.tag == _NULL:
            return []
        if isinstance(node, yaml.ScalarNode) and hasattr(kind, "SHORTHAND"):
            return self.assignments(node, kinds.child_kind(kind, kind.SHORTHAND), (*path, kind.SHORTHAND), place)
        if not isinstance(node, yaml.MappingNode):
            self._misshapen(path, place, "`key: value` pairs, with a space after each colon")
            return []
        found = []
        for name, value, at in self.entries(node):
            parts = tuple(name.split(".")) if kinds.is_section(kind) else (name,)
            if child := descend(kind, path, parts, at, self.findings):
                found += self.assignments(value, child, (*path, *parts), at)
        return found

    def _list(self, node: yaml.SequenceNode, kind: Any, path: KeyPath, place: str) -> Assignment:
        values: list[Any] = []
        places = []
        for index, item in enumerate(node.value):
            item_path = (*path, str(index))
            inner = self.assignments(item, kind, item_path)
            places.append((item_path, self.place(item)))
            for each in inner:
                places += [(each.path, each.place), *each.inner_places]
            if kinds.is_mapping(kind):
                values.append(_nested(inner, len(item_path)))
            else:
                values.append(inner[0].value if inner else None)
        return Assignment(path, values, place, tuple(places))

    def _text(self, node: yaml.ScalarNode, kind: Any) -> str | None:
        if node.tag == _NULL:
            return None
        if kinds.Shell in (*kinds.options(kind), kinds.entry_kind(kind)):
            return verbatim(node.value)
        return as_interpolation(node.value)

    def _misshapen(self, path: KeyPath, place: str, wanted: str) -> None:
        self.findings.error_at(place, f"{'.'.join(path) or 'this'} takes {wanted}.")
        self.findings.discard(".".join(path))


def _nested(assignments: list[Assignment], depth: int) -> dict[str, Any]:
    """As one mapping, without the first `depth` parts of each key."""
    whole: dict[str, Any] = {}
    for each in assignments:
        *parents, name = each.path[depth:] or each.path[-1:]
        functools.reduce(lambda node, part: node.setdefault(part, {}), parents, whole)[name] = each.value
    return whole


def read_override(text: str, findings: Findings) -> list[Assignment]:
    """`a.b=value`. A list's entry is named by its index or its name: `data.sets.0.weight`, `data.sets.code.weight`."""
    place = "command line"
    name, equals, value = text.partition("=")
    if not equals or not name:
        findings.error_at(place, f"`{text}` is not an override. Write key=value, with no spaces.")
        return []
    path = tuple(re.sub(r"\[(\w+)\]", r".\1", name.lstrip("+")).split("."))
    kind = descend(Spec, (), path, place, findings)
    if kind is None:
        return []
    if value in ("null", "~") and kinds.is_mapping(kind):
        findings.error_at(place, f"{name} cannot be unset as a whole. Set its keys, or the whole list that holds it.")
        return []
    node: yaml.Node | None = yaml.ScalarNode(_NULL if value in ("null", "~") else _TEXT, value)
    is_text = bool({str, kinds.Shell} & {*kinds.options(kind)}) and not kinds.entry_kind(kind)
    if value.lstrip().startswith(("[", "{", "'", '"')) and not is_text:
        try:
            node = _compose(value, f"{place}: {name}")
        except InputError as error:
            findings.errors.append(str(error))
            findings.discard(".".join(path))
            return []
    return Document(place, node, findings, has_lines=False).assignments(node, kind, path)


def descend(kind: Any, path: KeyPath, parts: KeyPath, place: str, findings: Findings) -> Any | None:
    """The kind that lies `parts` below `path`. For an unknown key, report the nearest and return None."""
    for depth, part in enumerate(parts):
        child = kinds.child_kind(kind, part) if kinds.is_mapping(kind) else kinds.entry_kind(kind)
        if child is None:
            above = (*path, *parts[:depth])
            findings.error_at(place, f"{'.'.join((*above, part))} is not a key. {_advice(kind, above, part, findings)}")
            return None
        kind = child
    return kind


def _advice(kind: Any, above: KeyPath, name: str, findings: Findings) -> str:
    if not kinds.is_section(kind):
        return f"{'.'.join(above)} takes a single value."
    if name == "extends":
        return "It works only at the top of a file."
    siblings = [*kinds.keys_of(kind), *([] if above else ["extends"])]
    elsewhere = [
        f"{title}.{name}"
        for title, section in kinds.keys_of(Spec).items()
        if kinds.is_section(section) and name in kinds.keys_of(section)
    ]
    if (close := nearest(name, siblings, 0.8)) or (not elsewhere and (close := nearest(name, siblings, 0.5))):
        meant = ".".join((*above, close))
        findings.discard(meant)
        return f"Did you mean {meant}?"
    return f"Did you mean {either(elsewhere)}?" if elsewhere else f"Use {either(siblings)}."


def _read_text(path: Path, source: str) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_BYTES + 1)
        if len(raw) > _MOST_BYTES:
            raise InputError(f"{source} is larger than {_MOST_BYTES >> 20} MiB, so it is not a spec.")
        return raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise InputError(f"{source} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{source}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def _compose(text: str, source: str, *, is_bundled: bool = False) -> yaml.Node | None:
    if is_bundled:
        # libyaml is ten times as fast, but explains less, and crashes on endless nesting.
        with suppress(yaml.YAMLError):
            return yaml.compose(text, FAST_LOADER)
    try:
        return yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        if "'\\t'" in problem:
            problem = "it holds a tab. Use spaces"
        elif "\xa0" in text:
            number = text[: text.index("\xa0")].count("\n") + 1
            problem += f". Line {number} holds a no-break space, which YAML takes for a letter"
        elif "flow" in problem and "${" in text:
            problem += ". Inside [ ] or { }, put a value with ${...} in quotes"
        raise InputError(f"{source}{line}: not valid YAML: {problem}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{source}: not valid YAML: {str(error).splitlines()[0]}.") from None
