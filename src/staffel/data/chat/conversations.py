"""Defines a conversation as a chat template takes it, and reads the nested fields of records."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
NESTED_TOO_DEEPLY = "it is nested too deeply"
# Marks a value of Parquet's that JSON has no type for, such as a timestamp. Unicode keeps it for a program's own use.
NOT_JSON_MARK = "\ufdd3"


class ExampleError(Exception):
    """One example cannot be used. The message completes `this line is broken:`."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    answers: list[int]  # The indices of the messages that are learnt.
    variables: dict[str, Any]  # The template's other variables, such as `tools`.


def record_fields(value: Any, known: Iterable[str]) -> dict[str, Any]:
    """Return an object's fields, with a name such as `Weight` changed to the `known` `weight` unless both occur."""
    if not isinstance(value, dict):
        return {}
    unclaimed = set(known) - value.keys()
    return {plain if (plain := name.strip().lower()) in unclaimed else name: item for name, item in value.items()}


def parse_embedded_json(value: Any) -> Any:
    """Return the list or object that a text spells in JSON, as tables often hold one. Other values stay as they are."""
    inner = value
    try:
        while isinstance(inner, str):
            inner = json.loads(inner, strict=False)
    except ValueError:
        return value
    return inner if isinstance(inner, list | dict) else value


def nested_field(fields: dict[str, Any], name: str, kind: type, owner: str = "its") -> Any:
    """Return a field that holds a list or an object, or an empty one if the field is unset."""
    value = parse_embedded_json(fields.get(name))
    if value in (None, "", "null", []):
        return kind()
    if isinstance(value, str):
        raise ExampleError(f"{owner} `{name}` is text that is not JSON")
    if not isinstance(value, kind):
        raise ExampleError(f"{owner} `{name}` is not {'a list' if kind is list else 'an object'}")
    return list(map(parse_embedded_json, value)) if isinstance(value, list) else value


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    """Return a value without the null fields of its objects at any depth, except those named in `keep`."""
    if isinstance(value, dict):
        return {name: without_nulls(item, keep) for name, item in value.items() if item is not None or name in keep}
    return [without_nulls(item, keep) for item in value] if isinstance(value, list) else value


def is_unicode(text: str) -> bool:
    """Whether a text has no lone surrogates, which stand for bytes that were not valid UTF-8."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
