"""Checks that a chat template shows everything that a conversation says.

Each piece of the conversation must pass two tests. Its words must be in the rendered text. And since another message
may have the same words, the conversation is rendered again with a numeric tag after each piece, which must appear.
"""

import copy
import dataclasses
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from staffel.data.chat.conversations import NOT_JSON_MARK, Conversation, ExampleError, Message
from staffel.data.chat.tools import function_part

Render = Callable[[Conversation], str]
# A tag is all digits, since those survive JSON's escapes and a change of case.
_TAG = "7301958264{:06}"
_THINKING_END = "</think>"
# Templates take these out of a message, and act on them.
_TEMPLATE_DIRECTIVES = re.compile(r"</?think>|/(?:no_?)?think|/system_override")
_ADVICE = "Name a template that shows it"


@dataclass(frozen=True)
class _Piece:
    """A part of a conversation that the template must show."""

    name: str  # What an error message calls the piece.
    texts: list[str]
    tag: str | None
    advice: str = _ADVICE
    # For reasoning, the index of its message. Templates drop reasoning on purpose once later messages follow.
    reasoning_index: int | None = None


def check_coverage(chat: Conversation, text: str, render: Render) -> None:
    """Raise ExampleError if `text`, which `render` made of the conversation, lacks or garbles a piece of it."""
    tagger = _Tagger(chat)
    tagged_text = render(tagger.tagged)
    _check_encoding(chat, text)
    for piece in tagger.pieces:
        if piece.tag and f"'{piece.tag}': 0" in tagged_text:
            raise ExampleError(f"the chat template prints {piece.name} as a Python object. Let it use `tojson`")
        is_placed = piece.tag is None or piece.tag in tagged_text
        if is_placed and all(_shows_words(part, text) for part in piece.texts):
            continue
        if is_placed or not _is_earlier_reasoning(piece, tagger.tagged, render):
            fault = "changes the text of" if is_placed and piece.tag else "leaves out"
            raise ExampleError(f"the chat template {fault} {piece.name}. {piece.advice}")


def _is_earlier_reasoning(piece: _Piece, tagged: Conversation, render: Render) -> bool:
    """Whether the piece is reasoning that the template does show while its message is the last."""
    if piece.reasoning_index is None or piece.tag is None:
        return False
    return piece.tag in render(dataclasses.replace(tagged, messages=tagged.messages[: piece.reasoning_index + 1]))


def _shows_words(piece: str, text: str) -> bool:
    """Whether the rendered text has all words of a message's piece, perhaps escaped. White space may differ."""
    if piece.strip() in text:
        return True
    words = set(_TEMPLATE_DIRECTIVES.sub(" ", piece).split()) - set(text.split())
    return all(any(spelling in text for spelling in _spellings(word)) for word in words)


def _spellings(text: str) -> tuple[str, ...]:
    return text, json.dumps(text, ensure_ascii=False)[1:-1], json.dumps(text)[1:-1], repr(text)[1:-1]


def _check_encoding(chat: Conversation, text: str) -> None:
    """Refuse a Parquet date or decimal, and tool arguments that are rendered as a quoted string, not as JSON."""
    if NOT_JSON_MARK in text:
        raise ExampleError("it holds a date or a decimal of Parquet's, whose spelling is lost. Store it as text")
    for number, message in enumerate(chat.messages, 1):
        for call in message.get("tool_calls", ()):
            arguments = function_part(call)["arguments"]
            if not isinstance(arguments, str):
                continue
            quoted = {f'"{spelling}"' for spelling in _spellings(arguments)[1:3]}
            if any(spelling in text for spelling in quoted):
                raise ExampleError(f"message {number} has tool `arguments` that are no JSON object")


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for part in value:
            yield from _texts_in(part)
    elif isinstance(value, str):
        yield value


class _Tagger:
    """Lists a conversation's `pieces`, and builds `tagged`, a copy with a numeric tag after each piece."""

    def __init__(self, chat: Conversation) -> None:
        self.tagged = copy.deepcopy(chat)
        self.pieces: list[_Piece] = []
        for index, message in enumerate(self.tagged.messages):
            self._tag_content(index, message)
            self._tag_reasoning(index, message)
            self._tag_calls(index, message)
        prompts = "".join(message["content"] for message in chat.messages if message["role"] == "system")
        for tool in self.tagged.variables["tools"] or ():
            self._tag_tool(function_part(tool), prompts)
        for document in chat.variables["documents"] or ():
            self.pieces.append(_Piece("its `documents`", [max(_texts_in(document), key=len, default="")], None))

    def _add(self, name: str, texts: list[str], advice: str = _ADVICE, reasoning_index: int | None = None) -> str:
        tag = _TAG.format(len(self.pieces))
        self.pieces.append(_Piece(name, texts, tag, advice, reasoning_index))
        return tag

    def _tag_content(self, index: int, message: Message) -> None:
        role, content = message["role"], message["content"]
        name = f"message {index + 1}, whose role is `{role}`"
        if isinstance(content, list | dict):
            tag = {self._add(name, list(_texts_in(content))): 0}
            message["content"] = [*content, tag] if isinstance(content, list) else content | tag
            return
        if not (content or "").strip():
            return
        thought, end, reply = content.rpartition(_THINKING_END) if role == "assistant" else ("", "", content)
        if _TEMPLATE_DIRECTIVES.sub("", thought).strip() and index == len(self.tagged.messages) - 1:
            thought += self._add_reasoning(index, thought)
        if _TEMPLATE_DIRECTIVES.sub("", reply).strip():
            advice = "Give it the role `system`" if role == "developer" else _ADVICE
            # gpt-oss treats the text before a tool call as reasoning.
            reply += self._add(name, [reply], advice, index if "tool_calls" in message else None)
        message["content"] = thought + end + reply

    def _tag_reasoning(self, index: int, message: Message) -> None:
        if reasoning := message.get("thinking"):
            message["thinking"] = message["reasoning_content"] = reasoning + self._add_reasoning(index, reasoning)

    def _add_reasoning(self, index: int, text: str) -> str:
        name = f"the reasoning of message {index + 1}"
        return self._add(name, [text], f"{_ADVICE}, or take the reasoning out", index)

    def _tag_calls(self, index: int, message: Message) -> None:
        for number, call in enumerate(message.get("tool_calls", ()), 1):
            function = function_part(call)
            arguments = function["arguments"]
            name = f"call {number} in the `tool_calls` of message {index + 1}"
            texts = [arguments] if isinstance(arguments, str) else list(_texts_in(arguments))
            tag = self._add(name, texts)
            if not arguments or arguments == "{}":
                function["name"] += tag
            elif isinstance(arguments, dict):
                function["arguments"] = arguments | {tag: 0}
            else:
                function["arguments"] = arguments + tag if isinstance(arguments, str) else [arguments, {tag: 0}]

    def _tag_tool(self, function: dict[str, Any], system_prompts: str) -> None:
        texts = list(_texts_in([function.get("name"), function.get("description")]))
        # Some datasets spell their tools out in the system prompt, and list them as well.
        if texts and all(_shows_words(part, system_prompts) for part in texts):
            return
        field = "description" if isinstance(function.get("description"), str) else "name"
        advice = f"{_ADVICE}, or describe the tools in the system prompt"
        function[field] = str(function.get(field, "")) + self._add("its `tools`", texts, advice)
