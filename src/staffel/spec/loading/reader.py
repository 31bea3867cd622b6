"""Reads YAML files and `key=value` overrides into assignments.

Scalars stay text here. YAML's own guesses (24:00:00 is 86400, off is False) never happen: the schema decides later.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from staffel.errors import InputError
from staffel.spec.findings import Findings, either, nearest, shown
from staffel.spec.loading.spec_text import LOOKALIKE, MOST_CHARACTERS, NO_TEXT, PASTED, clipped, culprit, read_text
from staffel.spec.loading.variables import MOST_STEPS, as_interpolation, verbatim
from staffel.spec.loading.yaml_nodes import MERGE, NULL, TEXT, compose
from staffel.spec.schema import keys
from staffel.spec.schema.trainer import Spec

KeyPath = tuple[str, ...]
_NULLS = ("null", "Null", "NULL", "~")
_NO_BREAK = re.compile("\xa0")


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
        self.nodes = 0
        self._has_lines = has_lines

    @classmethod
    def open(cls, path: Path, findings: Findings) -> "Document":
        source = shown(path)
        root, nodes = compose(text := read_text(path), source)
        if root is not None and root.tag != NULL and not isinstance(root, yaml.MappingNode):
            hint = culprit(text, LOOKALIKE)
            raise InputError(f"{source}:{root.start_mark.line + 1}: expected `key: value` lines.{hint}")
        document = cls(source, root, findings)
        document.nodes = nodes
        return document

    def place(self, node: yaml.Node) -> str:
        return f"{self.source}:{node.start_mark.line + 1}" if self._has_lines else self.source

    def entries(self, node: yaml.Node | None) -> Iterator[tuple[str, yaml.Node, str]]:
        """A mapping's names, values and places. A repeated name is an error."""
        seen: dict[str, str] = {}
        pairs = node.value if isinstance(node, yaml.MappingNode) else ()
        # A mapping's own keys beat those of its `<<`, wherever that stands.
        for name, value in sorted(pairs, key=lambda pair: pair[0].tag != MERGE):
            if name.tag == MERGE:
                for parent in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(parent, yaml.MappingNode):
                        self.findings.error_at(self.place(name), "<< takes an alias of `key: value` pairs, as *name.")
                    yield from self.entries(parent)
            elif not isinstance(name, yaml.ScalarNode):
                self.findings.error_at(self.place(name), "a key must be a plain word.")
            elif hint := culprit(name.value, NO_TEXT) or culprit(name.value, PASTED):
                self.findings.error_at(self.place(name), f"{clipped(name.value)!r} is not a key.{hint}")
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
        if keys.is_mapping(kind):
            return self._mapping(node, kind, path, place)
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node, kind, path, place)
        if isinstance(node, yaml.SequenceNode) and (entry := keys.entry_kind(kind)):
            return [self._list(node, entry, path, place)]
        wanted = "a list, with a dash before each entry" if keys.entry_kind(kind) else "a single value"
        self._refuse(path, place, f"takes {wanted}. Put text with `: ` or brackets in quotes.")
        return []

    def _mapping(self, node: yaml.Node, kind: Any, path: KeyPath, place: str) -> list[Assignment]:
        if node.tag == NULL:
            return []
        if isinstance(node, yaml.ScalarNode) and hasattr(kind, "SHORTHAND"):
            return self.assignments(node, keys.child_kind(kind, kind.SHORTHAND), (*path, kind.SHORTHAND), place)
        if not isinstance(node, yaml.MappingNode):
            hint = culprit(node.value, LOOKALIKE) if isinstance(node, yaml.ScalarNode) else ""
            self._refuse(path, place, f"takes `key: value` pairs, with a space after each colon.{hint}")
            return []
        found = []
        for name, value, at in self.entries(node):
            parts = tuple(name.split(".")) if keys.is_section(kind) else (name,)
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
            if keys.is_mapping(kind):
                values.append(_nested(inner, len(item_path)))
            else:
                values.append(inner[0].value if inner else None)
        return Assignment(path, values, place, tuple(places))

    def _scalar(self, node: yaml.ScalarNode, kind: Any, path: KeyPath, place: str) -> list[Assignment]:
        text, is_shell = node.value, keys.Shell in (*keys.options(kind), keys.entry_kind(kind))
        if node.tag == NULL:
            return [Assignment(path, None, place)]
        if hint := culprit(text, NO_TEXT):
            self._refuse(path, place, f"is not UTF-8 text.{hint}")
        elif not node.style and (hint := culprit(text, PASTED) or culprit(text, _NO_BREAK) * is_shell):
            self._refuse(path, place, f"looks pasted.{hint} If it is meant, put it in straight quotes in the spec.")
        elif not is_shell and text.count("$") + text.count("\\") > MOST_STEPS:
            self._refuse(path, place, f"has more than {MOST_STEPS} dollar signs and backslashes. Use fewer.")
        else:
            return [Assignment(path, verbatim(text) if is_shell else as_interpolation(text), place)]
        return []

    def _refuse(self, path: KeyPath, place: str, fault: str) -> None:
        self.findings.error_at(place, f"{'.'.join(path) or 'this'} {fault}")
        self.findings.discard(".".join(path))


def _nested(assignments: list[Assignment], depth: int) -> dict[str, Any]:
    """As one mapping, without the first `depth` parts of each key."""
    whole: dict[str, Any] = {}
    for each in assignments:
        *parents, name = each.path[depth:] or each.path[-1:]
        node = whole
        for part in parents:
            node[part] = node[part] if isinstance(node.get(part), dict) else {}
            node = node[part]
        node[name] = each.value
    return whole


def read_override(text: str, findings: Findings) -> list[Assignment]:
    """`a.b=value`. A list's entry is named by its index or its name: `data.sets.0.weight`, `data.sets.code.weight`."""
    place = "command line"
    name, equals, value = text.partition("=")
    if not equals or not name:
        hint = culprit(text, LOOKALIKE)
        findings.error_at(place, f"`{clipped(text)}` is not an override. Write key=value, with no spaces.{hint}")
        return []
    if len(text) > MOST_CHARACTERS:
        findings.error_at(place, f"{clipped(name)} has more than {MOST_CHARACTERS:,} characters. Put it in the spec.")
        return []
    path = tuple(re.sub(r"\[(\w+)\]", r".\1", name.lstrip("+")).split("."))
    kind = descend(Spec, (), path, place, findings)
    if kind is None:
        return []
    if value in _NULLS and keys.is_mapping(kind):
        findings.error_at(place, f"{name} cannot be unset as a whole. Set its keys, or the whole list that holds it.")
        return []
    node: yaml.Node | None = yaml.ScalarNode(NULL if value in _NULLS else TEXT, value)
    is_text = bool({str, keys.Shell} & {*keys.options(kind)}) and not keys.entry_kind(kind)
    if value.lstrip().startswith(("[", "{", "'", '"')) and not is_text:
        try:
            node, _ = compose(value, f"{place}: {name}", has_lines=False)
        except InputError as error:
            findings.errors.append(str(error))
            findings.discard(".".join(path))
            return []
    return Document(place, node, findings, has_lines=False).assignments(node, kind, path)


def descend(kind: Any, path: KeyPath, parts: KeyPath, place: str, findings: Findings) -> Any | None:
    """The kind that lies `parts` below `path`. For an unknown key, report the nearest and return None."""
    for depth, part in enumerate(parts):
        child = keys.child_kind(kind, part) if keys.is_mapping(kind) else keys.entry_kind(kind)
        if child is None:
            above = (*path, *parts[:depth])
            advice = _advice(kind, above, part, findings) + culprit(part)
            findings.error_at(place, f"{clipped('.'.join((*above, part)))} is not a key. {advice}")
            return None
        kind = child
    return kind


def _advice(kind: Any, above: KeyPath, name: str, findings: Findings) -> str:
    if not keys.is_section(kind):
        return f"{'.'.join(above)} takes a single value."
    if name == "extends":
        return "It works only at the top of a file."
    siblings = [*keys.keys_of(kind), *([] if above else ["extends"])]
    elsewhere = [
        f"{title}.{name}"
        for title, section in keys.keys_of(Spec).items()
        if keys.is_section(section) and name in keys.keys_of(section)
    ]
    if (close := nearest(name, siblings, 0.8)) or (not elsewhere and (close := nearest(name, siblings, 0.5))):
        meant = ".".join((*above, close))
        findings.discard(meant)
        return f"Did you mean {meant}?"
    return f"Did you mean {either(elsewhere)}?" if elsewhere else f"Use {either(siblings)}."
