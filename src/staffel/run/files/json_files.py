"""Reads whole JSON files, and checks them against type annotations. Errors name the file and how to repair it."""

import dataclasses
import functools
import json
import types
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

from staffel.errors import StorageError


def read_json(path: Path, shape: Any = Any, way_out: str = "") -> Any:
    """Return a file's content, which must fit the annotation `shape`. `way_out` tells the user how to mend the file."""
    with advising_if_missing(way_out):
        text = path.read_bytes()
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        raise StorageError(f"{path} is damaged: it is not JSON. {way_out}".strip()) from None
    check_shape(path, content, shape, way_out)
    return content


def check_shape(path: Path, content: Any, shape: Any, way_out: str) -> None:
    if fault := mismatch(content, shape):
        raise StorageError(f"{path} is damaged: {fault}. {way_out}".strip())


@contextmanager
def advising_if_missing(way_out: str) -> Iterator[None]:
    """Add `way_out` to a FileNotFoundError's message. It stays an OSError, since a lost mount raises it too."""
    try:
        yield
    except FileNotFoundError as error:
        if way_out:
            error.strerror = f"The file is missing. {way_out.removesuffix('.')}"
        raise


def known_fields(kind: Any, content: dict[str, Any]) -> dict[str, Any]:
    """Return the entries that the dataclass has fields for. A newer Staffel than the run's may have added others."""
    return {field.name: content[field.name] for field in dataclasses.fields(kind) if field.name in content}


def is_plain_name(name: object) -> bool:
    """Whether a name that was read from a file stays within the directory that it is joined to."""
    return isinstance(name, str) and name.isprintable() and "/" not in name and name not in ("", ".", "..")


def mismatch(value: Any, annotation: Any, place: str = "") -> str | None:
    """Return a phrase that says how the value differs from the annotation, or None if it fits.

    A dataclass or a TypedDict describes a JSON object. More keys are allowed: a newer Staffel may have written it.
    """
    if not isinstance(value, json_types(annotation)):
        return f"{place or 'it'} has the wrong type"
    if isinstance(value, list) and get_origin(annotation) is list:
        entry_annotation = get_args(annotation)[0]
        return next(filter(None, (mismatch(entry, entry_annotation, f"{place}[]") for entry in value)), None)
    if isinstance(value, dict):
        for name, child, is_required in _members(annotation):
            child_place = f"{place}.{name}" if place else name
            if name not in value:
                fault = f"{child_place} is missing" if is_required else None
            elif value[name] is None and not is_required and not dataclasses.is_dataclass(child):
                # An older Staffel may have stored null for a key that has a default.
                fault = None
            else:
                fault = mismatch(value[name], child, child_place)
            if fault:
                return fault
    return None


@functools.cache
def json_types(annotation: Any) -> tuple[type, ...]:
    """Return the Python types that `json.loads` may give for a value with this annotation."""
    origin = get_origin(annotation)
    if origin in (Union, types.UnionType):
        return tuple(kind for member in get_args(annotation) for kind in json_types(member))
    if origin is Literal:
        return tuple(map(type, get_args(annotation)))
    if is_typeddict(annotation) or dataclasses.is_dataclass(annotation):
        return (dict,)
    if hasattr(annotation, "__supertype__"):
        return json_types(annotation.__supertype__)
    widened: dict[Any, tuple[type, ...]] = {float: (int, float), Any: (object,)}
    return widened.get(annotation, (origin or annotation,))


@functools.cache
def _members(annotation: Any) -> list[tuple[str, Any, bool]]:
    """Return the name and annotation of each key of an object, and whether it is required."""
    if is_typeddict(annotation):
        required = annotation.__required_keys__
    elif dataclasses.is_dataclass(annotation):
        fields = dataclasses.fields(annotation)
        required = {field.name for field in fields if field.default is field.default_factory is dataclasses.MISSING}
    else:
        return []
    return [(name, child, name in required) for name, child in get_type_hints(annotation).items()]
