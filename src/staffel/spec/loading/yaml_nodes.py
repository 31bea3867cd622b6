"""Parses YAML into nodes, within limits of size and depth. Nothing is constructed, so no tag can run code."""

import re
from contextlib import suppress
from typing import Any, NoReturn

import yaml
from yaml.composer import Composer

from staffel.errors import InputError
from staffel.spec.loading.spec_text import LOOKALIKE, MOST_BYTES, MOST_CHARACTERS, culprit, line_at

FAST_LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
NULL, TEXT, MERGE, MAP = (f"tag:yaml.org,2002:{name}" for name in ("null", "str", "merge", "map"))
MOST_NODES, MOST_DEPTH = 50_000, 32
_PLAIN_TAG = re.compile(r"!|tag:yaml\.org,2002:\w+")


class _BoundedComposer(Composer, yaml.resolver.Resolver):
    """Takes either parser's events. An alias counts as all that it stands for."""

    def __init__(self, parser: Any, source: str, has_lines: bool) -> None:
        Composer.__init__(self)
        yaml.resolver.Resolver.__init__(self)
        self.check_event, self.peek_event, self.get_event = parser.check_event, parser.peek_event, parser.get_event
        self._source, self._has_lines = source, has_lines
        self.nodes = self._characters = self._depth = self._deepest = 0
        self._anchored: dict[str | None, tuple[int, int, int]] = {}  # Nodes, characters and depth.

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            if event.anchor in self.anchors and event.anchor not in self._anchored:
                self._refuse(event, f"*{event.anchor} stands inside what it stands for. Break the loop")
            self._count(event, *self._anchored.get(event.anchor, (1, 0, 1)))
            return super().compose_node(parent, index)
        if event.tag and not _PLAIN_TAG.fullmatch(event.tag):
            self._refuse(event, f"the tag {event.tag} means nothing here. Remove it, or put the text in quotes")
        if (length := len(getattr(event, "value", ""))) > MOST_CHARACTERS:
            self._refuse(event, f"a value may have at most {MOST_CHARACTERS:,} characters. Is it the right file?")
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
        if self._deepest > MOST_DEPTH:
            self._refuse(event, f"this is nested more than {MOST_DEPTH} deep. No key needs that")
        if self.nodes > MOST_NODES or self._characters > MOST_BYTES:
            limits = f"{MOST_NODES:,} keys and values, or {MOST_BYTES >> 20} MiB"
            self._refuse(event, f"with its aliases written out, this has more than {limits}. Name many files by a glob")

    def _refuse(self, event: Any, text: str) -> NoReturn:
        line = f":{event.start_mark.line + 1}" if self._has_lines else ""
        raise InputError(f"{self._source}{line}: {text}{'' if text.endswith('?') else '.'}")


def compose(text: str, source: str, *, has_lines: bool = True) -> tuple[yaml.Node | None, int]:
    """The root, and how many nodes it stands for."""

    def parsed_by(parser: Any) -> tuple[yaml.Node | None, int]:
        composer = _BoundedComposer(parser(text), source, has_lines)
        return composer.get_single_node(), composer.nodes

    # libyaml is ten times as fast, and takes tabs between words, but it explains less.
    with suppress(yaml.YAMLError, ValueError):
        return parsed_by(FAST_LOADER)
    try:
        return parsed_by(yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line, problem = error.problem_mark.line + 1 if error.problem_mark else 1, _problem(error, text)
    except yaml.reader.ReaderError as error:
        line, problem = line_at(text, error.position), f"it holds U+{error.character:04X}. Save it as plain UTF-8 text."
    except (ValueError, OverflowError):
        raise InputError(f"{source}: not valid YAML: an escape names no character. Use single quotes.") from None
    raise InputError(f"{source}{f':{line}' * has_lines}: not valid YAML: {problem}")


def _problem(error: yaml.MarkedYAMLError, text: str) -> str:
    problem = ", ".join(filter(None, (error.context, error.problem)))
    if "'\\t'" in problem:
        return "it holds a tab. Use spaces."
    if "'`'" in problem:
        return "it holds a backtick. Remove the lines of a Markdown fence, or put the value in quotes."
    if "flow" in problem and "${" in text:
        return f"{problem}. Inside [ ] or {{ }}, put a value with ${{...}} in quotes."
    return f"{problem}." + culprit(re.sub(r"(?m)(^| )#.*", "", text), LOOKALIKE)
