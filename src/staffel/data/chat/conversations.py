"""A conversation as a chat template takes it, and what the modules that read one from a record share."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
TOO_DEEP = "it is nested too deeply"
# Marks a value of Parquet's that JSON has no type for, such as a timestamp. Unicode keeps it for a program's own use.
NOT_JSON = "\ufdd3"


class ExampleError(Exception):
    """Its text follows `this line is broken:`."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    answers: list[int]  # Places among the messages.
    variables: dict[str, Any]  # What else the template gets.


def fields_of(value: Any, known: Iterable[str]) -> dict[str, Any]:
    """Return an object's fields. `Weight` counts as a known `weight`, unless that is there too."""
    if not isinstance(value, dict):
        return {}
    free = set(known) - value.keys()
    return {plain if (plain := name.strip().lower()) in free else name: each for name, each in value.items()}


def unpacked(value: Any) -> Any:
    """Return the list or object that a text spells in JSON, as tables often hold one. Other values stay as they are."""
    inner = value
    try:
        while isinstance(inner, str):
            inner = json.loads(inner, strict=False)
    except ValueError:
        return value
    return inner if isinstance(inner, list | dict) else value


def nested(fields: dict[str, Any], name: str, kind: type, owner: str = "its") -> Any:
    """Return a field that holds a list or an object, or an empty one if the field is unset."""
    value = unpacked(fields.get(name))
    if value in (None, "", "null", []):
        return kind()
    if isinstance(value, str):
        raise ExampleError(f"{owner} `{name}` is text that is not JSON")
    if not isinstance(value, kind):
        raise ExampleError(f"{owner} `{name}` is not {'a list' if kind is list else 'an object'}")
    return list(map(unpacked, value)) if isinstance(value, list) else value


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    """Drop the null fields of all objects in a value, but for those named in `keep`."""
    if isinstance(value, dict):
        return {name: without_nulls(it, keep) for name, it in value.items() if it is not None or name in keep}
    return [without_nulls(each, keep) for each in value] if isinstance(value, list) else value


def is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
