"""Finds the answers in a rendered conversation.

The text of a conversation's first turns need not be the start of the whole text: templates drop earlier thinking, and
move the system prompt. So an answer is found by rendering the whole with a stand-in for it, and seeing what stays.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property

from staffel.data.chat.conversations import Conversation, ExampleError, Message
from staffel.data.chat.coverage import check_coverage
from staffel.data.chat.messages import REASONING
from staffel.data.chat.templates import CLOSE, OPEN, render
from staffel.data.chat.tools import forms_of
from staffel.errors import InputError

Span = tuple[int, int]  # Characters, without the end.
_STAND_IN = "\ufdd2"
_ANSWER = {"role": "assistant", "content": _STAND_IN}
_NO_VARIABLES = {"tools": None, "documents": None}
_GENERATION = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


class Renderer:
    """`names` are `eos_token` and its like. `added` are the tokens that are never split, as one that ends a turn is."""

    def __init__(self, source: str, names: Mapping[str, str], added: Iterable[str]) -> None:
        self._source, self._names, self._has_blocks = source, names, bool(_GENERATION.search(source))
        tokens = sorted(filter(str.strip, added), key=len, reverse=True)
        self._token = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
        self._refusal: InputError | None = None

    def fitted(self, chat: Conversation) -> tuple[Conversation, str]:
        """Return the first form of the conversation that the template shows in full, and its text."""
        failures: list[ExampleError] = []
        omissions: list[ExampleError] = []
        for form in forms_of(chat):
            text = None
            try:
                check_coverage(form, text := self.text(form), self.text)
            except ExampleError as error:
                (failures if text is None else omissions).append(error)
            else:
                return form, text
        # A template that fails on one form and leaves out a part of another has the second fault.
        raise (omissions or failures)[0]

    def answers(self, chat: Conversation, text: str) -> list[Span]:
        """Return where the answers lie in the conversation's text."""
        blocks = self._blocks(chat, text) if self._has_blocks else []
        if blocks and len(chat.answers) == sum(message["role"] == "assistant" for message in chat.messages):
            return blocks
        turns = [self._turn(chat, place, text) for place in chat.answers]
        shared = [(max(a, c), min(b, d)) for a, b in turns for c, d in blocks if max(a, c) < min(b, d)]
        return shared if blocks else turns

    def framing_tokens(self) -> set[str]:
        """Return the added tokens that the template puts around the turns of a plain conversation."""
        question, found = {"role": "user", "content": "?"}, set()
        for messages in ([question, _ANSWER] * 2, [{"role": "system", "content": "?"}, question, _ANSWER]):
            with suppress(ExampleError):
                found.update(self._token.findall(self.text(Conversation(messages, [], _NO_VARIABLES))))
        return found

    def text(self, chat: Conversation) -> str:
        return self._text(chat, chat.messages)

    def _text(self, chat: Conversation, messages: list[Message], *, prompts: bool = False, marks: bool = False) -> str:
        variables = {**self._names, **chat.variables, "messages": messages, "add_generation_prompt": prompts}
        # The blocks that already wait for this worker must not each use up the time limit again.
        if self._refusal:
            raise self._refusal
        try:
            return render(self._source, variables, marks_generation=marks)
        except InputError as refusal:
            self._refusal = refusal
            raise
        except Exception as error:
            raise ExampleError(f"the chat template fails on it ({str(error).rstrip('.')})") from None

    def _blocks(self, chat: Conversation, text: str) -> list[Span]:
        """Each with the end of its turn, which some templates leave outside."""
        marked = self._text(chat, chat.messages, marks=True)
        if marked.replace(OPEN, "").replace(CLOSE, "") != text:
            return []
        blocks = enumerate(re.finditer(f"{OPEN}.*?{CLOSE}", marked, re.DOTALL))
        spans = [(block.start() - 2 * count, block.end() - 2 * count - 2) for count, block in blocks]
        return [(start, end + len(self._closing) * text.startswith(self._closing, end)) for start, end in spans]

    def _turn(self, chat: Conversation, place: int, text: str) -> Span:
        earlier, before, after = chat.messages[:place], None, None
        # A template may refuse a tool's result that follows no call.
        with suppress(ExampleError, ValueError):
            before, after = self._text(chat, [*earlier, _ANSWER, *chat.messages[place + 1 :]]).split(_STAND_IN)
        start, end = self._start(chat, place, text, before), self._end(chat, place, text, after)
        if start is None or end is None or start >= end:
            raise ExampleError(
                f"the chat template does not show where message {place + 1} lies. "
                "A template of your own can say so, with {% generation %}"
            )
        return start, end

    def _start(self, chat: Conversation, place: int, text: str, before: str | None) -> int | None:
        """Where the model takes over in a chat, which may be before an empty block of thinking."""
        prompt = None
        with suppress(ExampleError):
            prompt = self._text(chat, chat.messages[:place], prompts=True)
        is_prompted = prompt is not None and text.startswith(prompt)
        if before is not None and not (is_prompted and "add_generation_prompt" in self._source):
            return next((len(each) for each in (before, before.rstrip()) if text.startswith(each)), None)
        return len(prompt or "") if is_prompted else None

    def _end(self, chat: Conversation, place: int, text: str, after: str | None) -> int | None:
        if after is not None:
            token = self._token.match(after)
            rest = after[token.end() :] if token else after.removeprefix(self._closing)
            if text.endswith(rest):
                return len(text) - len(rest)
        # gpt-oss shows a call's reasoning only until the final answer follows.
        message = chat.messages[place]
        bare_call = {name: each for name, each in message.items() if name not in REASONING} | {"content": ""}
        for last in [message, bare_call] if "tool_calls" in message else [message]:
            so_far = self._text(chat, [*chat.messages[:place], last]).rstrip()
            if text.startswith(so_far):
                return len(so_far)
        return None

    @cached_property
    def _closing(self) -> str:
        """What ends an answer: all up to the first added token, or else all but the last white space."""
        chat = Conversation([{"role": "user", "content": "?"}, _ANSWER], [1], _NO_VARIABLES)
        with suppress(ExampleError):
            after = self._text(chat, chat.messages).partition(_STAND_IN)[2]
            return after[: token.end()] if (token := self._token.search(after)) else after.rstrip()
        return ""
