"""Tools, their calls and their results, which files and templates hold either as JSON objects or as JSON text."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

from staffel.data.chat.conversations import Conversation, ExampleError, Message, unpacked, without_nulls

# In a JSON Schema, only these may be null. Any other null is the padding of a table that the tools came from.
_MAY_BE_NULL = ("default", "const")


def function_of(tool_or_call: dict[str, Any]) -> dict[str, Any]:
    """Return the object that has the `name`. OpenAI's API puts it under `function`."""
    function = tool_or_call.get("function")
    return function if isinstance(function, dict) else tool_or_call


def tool_of(value: Any) -> dict[str, Any]:
    """Return one of a record's `tools` without the marks that a table leaves on it."""
    if not isinstance(value, dict):
        raise ExampleError("one of its `tools` is not an object")
    if "parameters" in function_of(value):
        value = _with(value, parameters=unpacked(function_of(value)["parameters"]))
    return dict(without_nulls(value, _MAY_BE_NULL))


def call_of(value: Any, place: str) -> dict[str, Any]:
    """Return one of a message's `tool_calls`, which has a name and arguments."""
    call = {name: each for name, each in value.items() if each is not None} if isinstance(value, dict) else {}
    if "function" in call:
        call["function"] = unpacked(call["function"])
    function = function_of(call)
    if not isinstance(function.get("name"), str):
        raise ExampleError(f"{place} has a tool call without a `name`")
    if "arguments" not in function and function.keys() - {"name", "id", "type"}:
        raise ExampleError(f"{place} has a tool call without `arguments`")
    return _with(call, arguments=function.get("arguments") or {})


def without_padding(message: Message, tools: list[dict[str, Any]]) -> Message:
    """Drop each null argument that the called tool does not have. A table's export gives a call those of all tools."""
    schemas = {str(each.get("name")): each.get("parameters") for each in map(function_of, tools)}

    def cleaned(call: dict[str, Any]) -> Any:
        arguments, schema = function_of(call)["arguments"], schemas.get(function_of(call)["name"])
        known = schema.get("properties", {}) if isinstance(schema, dict) else None
        if not isinstance(arguments, dict) or not isinstance(known, dict):
            return arguments
        return {name: each for name, each in arguments.items() if each is not None or name in known}

    return with_arguments(message, cleaned)


def with_arguments(message: Message, arguments_of: Callable[[dict[str, Any]], Any]) -> Message:
    """Return the message with other arguments in each of its calls."""
    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": [_with(call, arguments=arguments_of(call)) for call in message["tool_calls"]]}


def forms_of(chat: Conversation) -> Iterator[Conversation]:
    """Yield each form in which a template may want the conversation's calls and results, the usual one first.

    Most templates want arguments as an object, and DeepSeek's as text. Some take a result only as text, and some
    show a call only if its message's content is null.
    """
    seen = []
    for choices in itertools.product((False, True), repeat=3):
        messages = [_in_form(message, *choices) for message in chat.messages]
        if messages not in seen:
            seen.append(messages)
            yield dataclasses.replace(chat, messages=messages)


def _in_form(message: Message, null_content: bool, text_arguments: bool, text_results: bool) -> Message:
    def arguments_of(call: dict[str, Any]) -> Any:
        given = function_of(call)["arguments"]
        value = unpacked(given)
        if not text_arguments:
            return value
        is_encoded_once = isinstance(given, str) and not given.lstrip().startswith('"')
        return given if is_encoded_once else _as_text(value)

    if null_content and "tool_calls" in message and not message["content"]:
        message = message | {"content": None}
    elif text_results:
        message = message | {"content": _as_text(message["content"])}
    return with_arguments(message, arguments_of)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _with(tool_or_call: dict[str, Any], **fields: Any) -> dict[str, Any]:
    function = function_of(tool_or_call)
    return function | fields if function is tool_or_call else tool_or_call | {"function": function | fields}
