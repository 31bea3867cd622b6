"""Reads whole JSON files. A file that is missing or damaged is named, with the way out."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from staffel.errors import StorageError
from staffel.run.files.shapes import mismatch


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
    """Add the way out to a FileNotFoundError. It stays an OSError, since a node that has lost its mount gets it too."""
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
