"""Normalises tools, their calls and their results, which files and templates hold as JSON objects or as JSON text."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

from staffel.data.chat.conversations import Conversation, ExampleError, Message, parse_embedded_json, without_nulls

# In a JSON Schema, only these keys may be null. Any other null is padding from the table that held the tools.
_MAY_BE_NULL = ("default", "const")


def function_part(tool_or_call: dict[str, Any]) -> dict[str, Any]:
    """Return the object that has the `name`. OpenAI's API puts it under `function`."""
    function = tool_or_call.get("function")
    return function if isinstance(function, dict) else tool_or_call


def normalize_tool(value: Any) -> dict[str, Any]:
    """Return one of a record's `tools` without the nulls and the JSON text that storing it in a table leaves."""
    if not isinstance(value, dict):
        raise ExampleError("one of its `tools` is not an object")
    if "parameters" in function_part(value):
        value = _with_function_fields(value, parameters=parse_embedded_json(function_part(value)["parameters"]))
    return dict(without_nulls(value, _MAY_BE_NULL))


def normalize_call(value: Any, where: str) -> dict[str, Any]:
    """Return one of a message's `tool_calls`, which has a name and arguments."""
    call = {name: item for name, item in value.items() if item is not None} if isinstance(value, dict) else {}
    if "function" in call:
        call["function"] = parse_embedded_json(call["function"])
    function = function_part(call)
    if not isinstance(function.get("name"), str):
        raise ExampleError(f"{where} has a tool call without a `name`")
    if "arguments" not in function and function.keys() - {"name", "id", "type"}:
        raise ExampleError(f"{where} has a tool call without `arguments`")
    return _with_function_fields(call, arguments=function.get("arguments") or {})


def without_null_arguments(message: Message, tools: list[dict[str, Any]]) -> Message:
    """Drop null arguments that the called tool lacks. An exported table pads each call with all tools' arguments."""
    schemas = {str(item.get("name")): item.get("parameters") for item in map(function_part, tools)}

    def cleaned(call: dict[str, Any]) -> Any:
        arguments, schema = function_part(call)["arguments"], schemas.get(function_part(call)["name"])
        known = schema.get("properties", {}) if isinstance(schema, dict) else None
        if not isinstance(arguments, dict) or not isinstance(known, dict):
            return arguments
        return {name: item for name, item in arguments.items() if item is not None or name in known}

    return with_arguments(message, cleaned)


def with_arguments(message: Message, new_arguments: Callable[[dict[str, Any]], Any]) -> Message:
    """Return the message with other arguments in each of its calls."""
    if "tool_calls" not in message:
        return message
    calls = [_with_function_fields(call, arguments=new_arguments(call)) for call in message["tool_calls"]]
    return message | {"tool_calls": calls}


def conversation_forms(chat: Conversation) -> Iterator[Conversation]:
    """Yield each form in which a template may want the conversation's calls and results, the usual one first.

    Most templates want arguments as an object, and DeepSeek's as text. Some take a result only as text, and some
    show a call only if its message's content is null.
    """
    seen = []
    for choices in itertools.product((False, True), repeat=3):
        messages = [_message_in_form(message, *choices) for message in chat.messages]
        if messages not in seen:
            seen.append(messages)
            yield dataclasses.replace(chat, messages=messages)


def _message_in_form(message: Message, null_content: bool, text_arguments: bool, text_results: bool) -> Message:
    def new_arguments(call: dict[str, Any]) -> Any:
        given = function_part(call)["arguments"]
        value = parse_embedded_json(given)
        if not text_arguments:
            return value
        is_encoded_once = isinstance(given, str) and not given.lstrip().startswith('"')
        return given if is_encoded_once else _json_text(value)

    if null_content and "tool_calls" in message and not message["content"]:
        message = message | {"content": None}
    elif text_results:
        message = message | {"content": _json_text(message["content"])}
    return with_arguments(message, new_arguments)


def _json_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _with_function_fields(tool_or_call: dict[str, Any], **fields: Any) -> dict[str, Any]:
    function = function_part(tool_or_call)
    return function | fields if function is tool_or_call else tool_or_call | {"function": function | fields}
