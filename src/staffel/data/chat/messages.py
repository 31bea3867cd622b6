"""Brings one message, as OpenAI's API or ShareGPT writes it, into the form that chat templates take."""

import difflib
import functools
import unicodedata
from typing import Any

from staffel.data.chat.conversations import ExampleError, Message, fields_of, nested, unpacked
from staffel.data.chat.tools import call_of

REASONING = ("reasoning_content", "thinking", "reasoning")
# The names under which trainers take a message's share in the loss, each with the value that turns the loss off.
_SWITCHES = {**dict.fromkeys(("weight", "label", "train", "training", "loss", "loss_mask"), False), "masked": True}
_TRUTH = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_FIELDS = ("role", "content", "from", "value", "tool_calls", "function_call", *REASONING, *_SWITCHES)
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_NAMES = {
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "chatbot", "ai", "bing", "bard"), "assistant"),
    **dict.fromkeys(("human", "prompter"), "user"),
}
_SHAREGPT_ROLES = _OTHER_NAMES | dict.fromkeys(("observation", "function_response", "tool_response"), "tool")


def is_message(value: Any) -> bool:
    """Whether a value has the fields of OpenAI's messages or of ShareGPT's."""
    names = fields_of(value, _FIELDS).keys()
    return {"role", "content"} <= names or {"from", "value"} <= names


def message_of(value: Any, place: str, *, is_sharegpt: bool = False) -> Message:
    """Return a message with text for its content, a `weight` of 0 or 1, no nulls, and both names for its reasoning."""
    given = fields_of(value, _FIELDS)
    if given.get("role") is None and given.get("from") is not None and "value" in given:
        given["role"], given["content"], is_sharegpt = given.pop("from"), given.pop("value"), True
    message = {name: each for name, each in given.items() if each is not None}
    if not isinstance(role := message.get("role"), str):
        raise ExampleError(f"{place} has no `role`")
    if is_sharegpt:
        role = role.strip().lower()
        message["role"] = _SHAREGPT_ROLES.get(role, role)
    _take_calls(message, place)
    _check_role(message["role"], place)
    _take_text(message, place)
    if "content" not in message:
        is_null = "content" in given and message["role"] != "user"
        if not (is_null or "tool_calls" in message or "thinking" in message):
            raise ExampleError(f"{place} has no `content`")
        message["content"] = ""
    return message if _is_learnt(message, place) else message | {"weight": 0}


def is_answer(message: Message) -> bool:
    """Whether a message is the assistant's, is to be learnt, and says something."""
    is_wanted = message["role"] == "assistant" and message.get("weight") != 0
    return is_wanted and bool(message["content"].strip() or "tool_calls" in message or "thinking" in message)


def truth_of(value: Any) -> bool | None:
    """Read 0 or 1, also as a boolean or as text. Return None for any other value."""
    return _TRUTH.get(str(value).strip().lower())


def _is_learnt(fields: dict[str, Any], place: str) -> bool:
    switches = {name: fields[name] for name in _SWITCHES if fields.get(name) is not None}
    for name, value in switches.items():
        if truth_of(value) is None:
            raise ExampleError(f"{place} has the `{name}` {value!r:.40}. A message is learnt in full (1) or not (0)")
    return all(truth_of(value) != _SWITCHES[name] for name, value in switches.items())


def _check_role(role: str, place: str) -> None:
    """Many templates print any role as it is, and a misspelt assistant's turn would silently not be learnt."""
    meant = _meant_role(role)
    if meant != role:
        known = "an answer's is" if meant == "assistant" else "templates know it as"
        raise ExampleError(f"{place} has the role `{role}`, and {known} `{meant}`")


@functools.lru_cache
def _meant_role(role: str) -> str:
    plain = unicodedata.normalize("NFKC", role).lower().strip(" \t\r\n.:")
    return _OTHER_NAMES.get(plain) or next(iter(difflib.get_close_matches(plain, _ROLES, 1, 0.75)), role)


def _take_calls(message: Message, place: str) -> None:
    """Put the calls into `tool_calls`, also from OpenAI's older `function_call` and ShareGPT's role of that name."""
    calls = nested(message, "tool_calls", list, f"in {place},")
    functions = [nested(message, "function_call", dict, f"in {place},")]
    if message["role"] == "function_call":
        content = unpacked(message.pop("content", None))
        if not content or not isinstance(content, list | dict):
            raise ExampleError(f"{place} is a `function_call`, and holds no JSON object")
        message["role"], functions = "assistant", content if isinstance(content, list) else [content]
    calls = calls or [{"type": "function", "function": each} for each in functions if each]
    for name in ("tool_calls", "function_call"):
        message.pop(name, None)
    if calls:
        message["tool_calls"] = [call_of(each, place) for each in calls]


def _take_text(message: Message, place: str) -> None:
    """Join the content's parts, and put the reasoning under both names that templates read."""
    content, thoughts = message.get("content", ""), [message.pop(name, "") for name in REASONING]
    parts = content if isinstance(content, list) else [content]
    is_json_result = message["role"] in ("tool", "ipython", "function") and not all(map(_is_part, parts or [None]))
    if is_json_result:
        message["content"] = content if isinstance(content, str | list | dict) else str(content).lower()
    elif isinstance(content, list | dict):
        texts = [_text_of_part(part, place) for part in parts]
        message["content"] = "".join(text for is_thought, text in texts if not is_thought)
        thoughts.append("".join(text for is_thought, text in texts if is_thought))
    elif not isinstance(content, str):
        raise ExampleError(f"{place} has a `content` that is not text")
    if not all(isinstance(each, str) for each in thoughts):
        raise ExampleError(f"{place} has reasoning that is not text")
    if reasoning := next(filter(str.strip, thoughts), None):
        message |= {"thinking": reasoning, "reasoning_content": reasoning}


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in (*_TEXT_PARTS, "image", "image_url", "input_image")


def _text_of_part(part: Any, place: str) -> tuple[bool, str]:
    """Return whether a part of a message's content is reasoning, and its text."""
    if isinstance(part, str):
        return False, part
    fields = fields_of(part, ("type", "text", "content", *_SWITCHES))
    kind = str(fields.get("type") or "text")
    if kind not in _TEXT_PARTS and kind not in REASONING:
        raise ExampleError(f"{place} has a part of the type `{kind}`, and only text can be learnt")
    if not _is_learnt(fields, place):
        raise ExampleError(f"{place} has a part that is not to be learnt. A message is learnt in full or not at all")
    for name in (_TEXT_PARTS.get(kind, kind), "text", "content"):
        if isinstance(fields.get(name), str):
            return kind in REASONING, fields[name]
    raise ExampleError(f"{place} has a part without `text`")
