"""Names a sweep's runs after their overrides, in characters that need no quotes in a shell."""

import hashlib
import re
from collections.abc import Callable, Collection, Sequence

from staffel.experiments.sweep.entries import Entry, key_of

_MAX_VALUE_CHARACTERS, _MAX_NAME_CHARACTERS = 24, 100
# These parts of a key say little without the one before them, as in `data.sets.code.weight`.
_VAGUE = {"name", "path", "weight", "count", "rank", "type"}


def run_name(entry: Entry, swept_keys: Collection[str], is_taken: Callable[[str], bool]) -> str:
    """Return a free name such as `lr-1e-3_code.weight-2`. A digest tells apart what would read alike."""
    shown = entry.unnamed if entry.name else entry.overrides
    parts = [f"{short_key(key_of(text), swept_keys)}-{_short_value(text.partition('=')[2])}" for text in shown]
    name = re.sub(r"[^A-Za-z0-9_.+-]+", "-", "_".join(filter(None, [entry.name, *parts]))).lstrip(".-") or "base"
    is_fit, salt = len(name) <= _MAX_NAME_CHARACTERS, 0
    found = name if is_fit else ""
    while not found or is_taken(found):
        found, salt = f"{name[:_MAX_NAME_CHARACTERS]}-{_digest([*entry.overrides, str(salt)])}", salt + 1
    return found


def short_key(key: str, keys: Collection[str]) -> str:
    """Return the shortest end of a dotted key that says enough, and that no other key has."""
    parts = key.split(".")
    for count in range(2 if parts[-1] in _VAGUE or parts[-1].isdecimal() else 1, len(parts)):
        if not any(other != key and other.split(".")[-count:] == parts[-count:] for other in keys):
            return ".".join(parts[-count:])
    return key


def _short_value(text: str) -> str:
    is_path = "/" in text and not text.startswith(("[", "{"))
    words = re.findall(r"[A-Za-z0-9_.+-]+", text.rstrip("/").rpartition("/")[2] if is_path else text)
    short = "-".join(words)
    if short and len(short) <= _MAX_VALUE_CHARACTERS:
        return short
    return f"{short[: _MAX_VALUE_CHARACTERS - 7]}-{_digest([text])}".lstrip("-")


def _digest(texts: Sequence[str]) -> str:
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:6]
