"""Reads a conversation from a record: OpenAI's `messages`, ShareGPT, Alpaca, or a prompt and its completion."""

from typing import Any

from staffel.data.chat.conversations import (
    Conversation,
    ExampleError,
    Message,
    fields_of,
    nested,
    unpacked,
    without_nulls,
)
from staffel.data.chat.messages import REASONING, is_answer, is_message, message_of, truth_of
from staffel.data.chat.tools import tool_of, without_padding

NO_LAYOUT = (
    "has neither `messages`, nor ShareGPT's `conversations`, nor `prompt` and `completion`, "
    "nor Alpaca's `instruction` and `output`"
)
_CHATS = ("messages", "conversations", "conversation")
_PAIRS = (("prompt", "completion"), ("instruction", "output"), ("instruction", "response"))
_PREFERENCES = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"))
# Alpaca's and Dolly's names for the text that an instruction is about.
_INPUTS = ("input", "context")
_SYSTEM = ("system", "system_prompt")
_LABELS = ("label", "kto_tag")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_FIELDS = frozenset(
    (*_CHATS, *_INPUTS, *_SYSTEM, *_LABELS, *_MEDIA, *REASONING, *(name for it in _PAIRS + _PREFERENCES for name in it))
) | {"history", "weight", "tools", "functions", "documents", "chat_template_kwargs"}


def is_field(name: str) -> bool:
    """Whether a column of this name bears on an example."""
    return name.strip().lower() in _FIELDS


def is_example(record: Any) -> bool:
    """Whether a record has the fields of instruction data, be they usable or not."""
    fields = fields_of(record, _FIELDS)
    has_chat = "messages" in fields or "conversations" in fields or _is_chat(fields.get("conversation"))
    return has_chat or any(set(pair) <= fields.keys() for pair in _PAIRS + _PREFERENCES)


def conversation_of(record: Any) -> Conversation:
    """Return what a record says, or raise ExampleError."""
    fields = fields_of(record, _FIELDS)
    context, rest = _turns(fields)
    _refuse_other_kinds(fields, rest)
    tools = _tools(fields)
    messages = [without_padding(each, tools) for each in _with_system(fields, context + rest)]
    first = len(messages) - len(rest) if context else 0
    answers = [place for place, each in enumerate(messages) if place >= first and is_answer(each)]
    variables = {"tools": tools or None, "documents": without_nulls(nested(fields, "documents", list)) or None}
    options = without_nulls(nested(fields, "chat_template_kwargs", dict))
    return Conversation(messages, answers if _is_weighted(fields) else [], variables | options)


def _is_chat(value: Any) -> bool:
    messages = unpacked(value)
    return isinstance(messages, list) and any(is_message(unpacked(each)) for each in messages)


def _turns(fields: dict[str, Any]) -> tuple[list[Message], list[Message]]:
    """Return the messages that are only context, and those after them, whose answers are learnt."""
    for name in _CHATS:
        if _is_chat(fields.get(name)) if name == "conversation" else fields.get(name) is not None:
            return [], _with_answer(fields, _messages(fields, name))
    pairs = [pair for pair in _PAIRS if set(pair) <= fields.keys()]
    # In a table of several layouts, a record has null in the others' columns.
    for question, answer in sorted(pairs, key=lambda pair: [fields[name] is None for name in pair]):
        if any(fields.get(name) is not None for name in (question, answer)):
            return _pair(fields, question, answer)
    _refuse_other_kinds(fields, [])
    raise ExampleError(f"it {NO_LAYOUT}")


def _messages(fields: dict[str, Any], name: str) -> list[Message]:
    values = nested(fields, name, list)
    is_sharegpt = name.startswith("conversation")
    messages = [
        message_of(value, f"message {number} of its `{name}`", is_sharegpt=is_sharegpt)
        for number, value in enumerate(values, 1)
    ]
    # OpenAI's older API gave a call's result the role `function`.
    return [each | {"role": "tool"} if each["role"] == "function" else each for each in messages]


def _with_answer(fields: dict[str, Any], messages: list[Message]) -> list[Message]:
    """Append the record's own answer to a chat that ends with a question."""
    name = next((answer for _, answer in _PAIRS if fields.get(answer)), None)
    is_open = bool(messages) and messages[-1]["role"] != "assistant"
    return messages + _answer(fields, name) if name and is_open else messages


def _answer(fields: dict[str, Any], name: str) -> list[Message]:
    if isinstance(fields[name], list):
        return _messages(fields, name)
    reply = {"role": "assistant", "content": fields[name], **{each: fields.get(each) for each in REASONING}}
    return [message_of(reply, f"its `{name}`")]


def _pair(fields: dict[str, Any], question: str, answer: str) -> tuple[list[Message], list[Message]]:
    if _is_chat(fields[question]) and _is_chat(fields[answer]):
        fields = fields | {name: unpacked(fields[name]) for name in (question, answer)}
    for name in (question, answer):
        if not isinstance(fields[name], str | list | None):
            raise ExampleError(f"its `{name}` is neither text nor a list of messages")
    is_listed = isinstance(fields[question], list)
    asked = _messages(fields, question) if is_listed else [{"role": "user", "content": _request(fields, question)}]
    history, answered = _history(fields), _answer(fields, answer)
    return (history + asked, answered) if question == "prompt" else ([], history + asked + answered)


def _request(fields: dict[str, Any], question: str) -> str:
    """Return the user's message: the instruction, and after an empty line its input."""
    texts = []
    for name in dict.fromkeys(("instruction", question, *_INPUTS)):
        text = fields.get(name)
        if not isinstance(text, str | None):
            raise ExampleError(f"its `{name}` is not text")
        # A prompt is often made of the columns beside it.
        is_in_prompt = question == "prompt" and (text or "").strip() in (fields[question] or "")
        if text and (name == question or (text.strip() and not is_in_prompt)):
            texts.append(text)
    if not texts and fields[question] is None:
        raise ExampleError(f"its `{question}` is empty")
    return "\n\n".join(texts)


def _history(fields: dict[str, Any]) -> list[Message]:
    rounds = nested(fields, "history", list)
    if not all(isinstance(each, list) and list(map(type, each)) == [str, str] for each in rounds):
        raise ExampleError("its `history` is not a list of pairs of a question and its answer")
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for each in rounds for role, text in zip(roles, each, strict=True)]


def _with_system(fields: dict[str, Any], messages: list[Message]) -> list[Message]:
    """Put the record's own system prompt first, unless a message repeats it."""
    for name in _SYSTEM:
        if fields.get(name):
            system = message_of({"role": "system", "content": fields[name]}, f"its `{name}`")
            said = [each["content"].strip() for each in messages if each["role"] in ("system", "developer")]
            messages = messages if system["content"].strip() in ("", *said) else [system, *messages]
    return messages


def _tools(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """ShareGPT's `tools` and OpenAI's older `functions` list bare functions, which templates expect wrapped."""
    name = "tools" if nested(fields, "tools", list) else "functions"
    tools = list(map(tool_of, nested(fields, name, list)))
    if name == "tools" and fields.get("conversations") is None:
        return tools
    return [each if "function" in each else {"type": "function", "function": each} for each in tools]


def _refuse_other_kinds(fields: dict[str, Any], messages: list[Message]) -> None:
    """Refuse a record that is more than text to be learnt."""
    # Some preference sets add `messages` that end with the chosen answer, for fine-tuning.
    is_answered = bool(messages) and is_answer(messages[-1])
    for better, worse in _PREFERENCES:
        if fields.get(better) is not None and fields.get(worse) is not None and not is_answered:
            raise ExampleError(
                f"it is preference data, with `{better}` and `{worse}`, and Staffel trains on answers alone. "
                f"To learn the better one, make it the last of the `messages`"
            )
    for name in _LABELS:
        label = fields.get(name)
        is_verdict = isinstance(label, int | float) or truth_of(label) is not None
        if is_verdict and not truth_of(label):
            raise ExampleError(
                f"its `{name}` is {label!r}, which in preference data marks an answer as not to be learnt in full. "
                "If it means something else, rename it"
            )
    for name in _MEDIA:
        if fields.get(name):
            raise ExampleError(f"it has `{name}`, and only text can be learnt")


def _is_weighted(fields: dict[str, Any]) -> bool:
    weight = fields.get("weight")
    if weight is not None and truth_of(weight) is None:
        raise ExampleError(f"its `weight` is {weight!r:.40}. An example is learnt in full (1) or not (0)")
    return truth_of(weight) is not False
