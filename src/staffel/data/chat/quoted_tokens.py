"""Keeps a special token that a message quotes, such as `<|im_end|>`, apart from those that the template writes."""

import dataclasses
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from staffel.data.chat.answer_spans import Span
from staffel.data.chat.conversations import Conversation
from staffel.data.tokenizer.encoding import Tokenizer
from staffel.data.tokenizer.special_tokens import hide_tokens_in_json, looks_special, pattern_for_tokens

# Stands before each quoted token while the template runs. Unicode keeps it for a program's own use.
_QUOTE_MARK = "\ufdd4"
_RENDERED_MARK = re.compile(rf"{_QUOTE_MARK}|\\ufdd4")
# Chat data writes reasoning and tool calls into the content with such tokens, and means them.
_MARKUP = re.compile("think|thought|reason|answer|solution|tool|function|python", re.IGNORECASE)


class QuotedTokens:
    """Encodes the special tokens that a conversation's messages spell as plain text.

    `framing` are the added tokens with which the template sets turns apart. DeepSeek's are not declared special.
    """

    def __init__(self, tokenizer: Tokenizer, framing: Iterable[str]) -> None:
        self._tokenizer = tokenizer
        controls = {*tokenizer.special_spellings, *filter(looks_special, framing)}
        self._spellings = {spelling for spelling in controls if not _MARKUP.search(spelling)}
        self._spelling = pattern_for_tokens(self._spellings)
        self._in_text = re.compile(f"({_RENDERED_MARK.pattern})?({self._spelling.pattern})")

    def marked(self, chat: Conversation) -> Conversation:
        """Return the conversation with a mark before each special token that it spells."""
        quoting = {name: self._with_marks(chat.variables[name]) for name in ("tools", "documents")}
        return dataclasses.replace(chat, messages=self._with_marks(chat.messages), variables=chat.variables | quoting)

    def count(self, marked_text: str) -> int:
        """Return how many special tokens the messages spell in a marked conversation's text."""
        return sum(bool(mark) for mark, _ in self._in_text.findall(marked_text))

    def encode(self, marked_text: str, spans: list[Span]) -> tuple[Any, list[Span]]:
        """Encode a marked conversation's text, and return the spans as they lie in the encoding's offsets."""
        hidden = self._with_hidden_names
        moved = [(len(hidden(marked_text[:start])), len(hidden(marked_text[:end]))) for start, end in spans]
        return self._backend.encode(hidden(marked_text), add_special_tokens=False), moved

    def _with_marks(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._with_marks(name): self._with_marks(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(self._with_marks, value))
        return self._spelling.sub(rf"{_QUOTE_MARK}\g<0>", value) if isinstance(value, str) else value

    def _with_hidden_names(self, marked_text: str) -> str:
        """Give the template's own tokens the names that `_backend` knows, and leave the quoted ones their spelling."""
        return self._in_text.sub(lambda match: match[2] if match[1] else self._hidden_names[match[2]], marked_text)

    @cached_property
    def _backend(self) -> Any:
        """The tokenizer with the special tokens under other names, in which their spellings are text."""
        hidden = hide_tokens_in_json(self._tokenizer.definition, self._spellings)
        return Tokenizer(self._tokenizer.identity, hidden).backend()

    @cached_property
    def _hidden_names(self) -> dict[str, str]:
        published = self._tokenizer.backend()
        return {spelling: self._backend.id_to_token(published.token_to_id(spelling)) for spelling in self._spellings}
