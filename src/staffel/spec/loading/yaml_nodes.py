"""Parses YAML into nodes, within limits of size and depth. Nothing is constructed, so no tag can run code."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import yaml
from yaml.composer import Composer

from staffel.errors import InputError
from staffel.spec.findings import Findings, shown
from staffel.spec.loading.spec_text import (
    LOOKALIKE,
    MAX_FILE_BYTES,
    MAX_VALUE_CHARACTERS,
    NO_TEXT,
    PASTED,
    clipped,
    culprit,
    line_at,
    read_text,
)

FAST_LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
NULL_TAG, TEXT_TAG, MERGE_TAG, MAP_TAG = (f"tag:yaml.org,2002:{name}" for name in ("null", "str", "merge", "map"))
MAX_NODES, _MAX_DEPTH = 50_000, 32
_PLAIN_TAG = re.compile(r"!|tag:yaml\.org,2002:\w+")


@dataclass
class Document:
    """One YAML file, or one override's value, as nodes that know their lines."""

    source: str
    root: yaml.Node | None
    findings: Findings
    node_count: int = 0
    has_lines: bool = True

    @classmethod
    def open(cls, path: Path, findings: Findings) -> "Document":
        source, text = shown(path), read_text(path)
        root, node_count = compose(text, source)
        if root is not None and root.tag != NULL_TAG and not isinstance(root, yaml.MappingNode):
            hint = culprit(text, LOOKALIKE)
            raise InputError(f"{source}:{root.start_mark.line + 1}: expected `key: value` lines.{hint}")
        return cls(source, root, findings, node_count)

    def place(self, node: yaml.Node) -> str:
        return f"{self.source}:{node.start_mark.line + 1}" if self.has_lines else self.source

    def entries(self, node: yaml.Node | None) -> Iterator[tuple[str, yaml.Node, str]]:
        """Yield a mapping's names, values and places. A repeated name is an error."""
        seen: dict[str, str] = {}
        pairs = node.value if isinstance(node, yaml.MappingNode) else ()
        # A mapping's own keys beat those of its `<<`, wherever that stands.
        for name, value in sorted(pairs, key=lambda pair: pair[0].tag != MERGE_TAG):
            place = self.place(name)
            if name.tag == MERGE_TAG:
                for parent in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(parent, yaml.MappingNode):
                        self.findings.error_at(place, "<< takes an alias of `key: value` pairs, as *name.")
                    yield from self.entries(parent)
            elif not isinstance(name, yaml.ScalarNode):
                self.findings.error_at(place, "a key must be a plain word.")
            elif hint := culprit(name.value, NO_TEXT) or culprit(name.value, PASTED):
                self.findings.error_at(place, f"{clipped(name.value)!r} is not a key.{hint}")
            elif name.value in seen:
                self.findings.error_at(place, f"{name.value} is set already, at {seen[name.value]}. Keep one.")
            else:
                seen[name.value] = place
                yield name.value, value, place

    def take(self, name: str) -> yaml.Node | None:
        """Remove a top-level key that is no part of the schema, and return its value."""
        value = next((value for known, value, _ in self.entries(self.root) if known == name), None)
        if value is not None and self.root is not None:
            self.root.value = [pair for pair in self.root.value if pair[0].value != name]
        return value


class _BoundedComposer(Composer, yaml.resolver.Resolver):
    """Builds nodes from either parser's events, within the limits. An alias counts as all that it stands for."""

    def __init__(self, parser: Any, source: str, has_lines: bool) -> None:
        Composer.__init__(self)
        yaml.resolver.Resolver.__init__(self)
        self.check_event, self.peek_event, self.get_event = parser.check_event, parser.peek_event, parser.get_event
        self._source, self._has_lines = source, has_lines
        self.nodes = self._characters = self._depth = self._deepest = 0
        self._anchored: dict[str | None, tuple[int, int, int]] = {}  # Each anchor's nodes, characters and depth.

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            if event.anchor in self.anchors and event.anchor not in self._anchored:
                self._refuse(event, f"*{event.anchor} stands inside what it stands for. Break the loop")
            self._count(event, *self._anchored.get(event.anchor, (1, 0, 1)))
            return super().compose_node(parent, index)
        if event.tag and not _PLAIN_TAG.fullmatch(event.tag):
            self._refuse(event, f"the tag {event.tag} means nothing here. Remove it, or put the text in quotes")
        if (length := len(getattr(event, "value", ""))) > MAX_VALUE_CHARACTERS:
            self._refuse(event, f"a value may have at most {MAX_VALUE_CHARACTERS:,} characters. Is it the right file?")
        nodes, characters, deepest, self._deepest = self.nodes, self._characters, self._deepest, 0
        self._count(event, 1, length, 1)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor:
            self._anchored[event.anchor] = (
                self.nodes - nodes,
                self._characters - characters,
                self._deepest - self._depth,
            )
        self._deepest = max(self._deepest, deepest)
        return node

    def _count(self, event: Any, nodes: int, characters: int, depth: int) -> None:
        self.nodes += nodes
        self._characters += characters
        self._deepest = max(self._deepest, self._depth + depth)
        if self._deepest > _MAX_DEPTH:
            self._refuse(event, f"this is nested more than {_MAX_DEPTH} deep. No key needs that")
        if self.nodes > MAX_NODES or self._characters > MAX_FILE_BYTES:
            limits = f"{MAX_NODES:,} keys and values, or {MAX_FILE_BYTES >> 20} MiB"
            self._refuse(event, f"with its aliases written out, this has more than {limits}. Name many files by a glob")

    def _refuse(self, event: Any, text: str) -> NoReturn:
        line = f":{event.start_mark.line + 1}" if self._has_lines else ""
        raise InputError(f"{self._source}{line}: {text}{'' if text.endswith('?') else '.'}")


def compose(text: str, source: str, *, has_lines: bool = True) -> tuple[yaml.Node | None, int]:
    """Return the root node of a YAML text, and the number of nodes with the aliases written out."""

    def parsed_by(parser: Any) -> tuple[yaml.Node | None, int]:
        composer = _BoundedComposer(parser(text), source, has_lines)
        return composer.get_single_node(), composer.nodes

    # libyaml is ten times as fast, and accepts tabs between words. Only PyYAML's own parser accepts `{key:}`, and it
    # explains a fault better.
    with suppress(yaml.YAMLError, ValueError):
        return parsed_by(FAST_LOADER)
    try:
        return parsed_by(yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line, problem = error.problem_mark.line + 1 if error.problem_mark else 1, _describe_problem(error, text)
    except yaml.reader.ReaderError as error:
        line, problem = line_at(text, error.position), f"it holds U+{error.character:04X}. Save it as plain UTF-8 text."
    except (ValueError, OverflowError):
        raise InputError(f"{source}: not valid YAML: an escape names no character. Use single quotes.") from None
    raise InputError(f"{source}{f':{line}' * has_lines}: not valid YAML: {problem}")


def _describe_problem(error: yaml.MarkedYAMLError, text: str) -> str:
    problem = ", ".join(filter(None, (error.context, error.problem)))
    if "'\\t'" in problem:
        return "it holds a tab. Use spaces."
    if "'`'" in problem:
        return "it holds a backtick. Remove the lines of a Markdown fence, or put the value in quotes."
    if "flow" in problem and "${" in text:
        return f"{problem}. Inside [ ] or {{ }}, put a value with ${{...}} in quotes."
    return f"{problem}." + culprit(re.sub(r"(?m)(^| )#.*", "", text), LOOKALIKE)
