"""Reads text as people save it, and names the characters that editors and web pages slip into it."""

import re
import stat
import unicodedata
from pathlib import Path

from staffel.errors import InputError
from staffel.spec.findings import shown
from staffel.text import decoded

MAX_FILE_BYTES = 4 << 20
MAX_VALUE_CHARACTERS = 1 << 16
_UNSEEN = "\xa0\xad\u2000-\u200b\u200e\u200f\u202a-\u202f\u2060\u3000\ufeff"
_QUOTES = "\u2018-\u201f\xab\xbb"
_DASHES = "\u2010-\u2015\u2212"
_WIDE = "\uff01-\uff5e"
LOOKALIKE = re.compile(f"[{_UNSEEN}{_QUOTES}{_DASHES}{_WIDE}]")
NOT_ASCII = re.compile(r"[^\x00-\x7f]")
# No path or variable can carry a NUL. Surrogates stand for bytes that are not UTF-8.
NO_TEXT = re.compile(r"[\x00\ud800-\udfff]")
# Within a value these may be meant. At its ends, or before a comment or the next override, they are not.
PASTED = re.compile(rf"^[{_UNSEEN}{_QUOTES}{_DASHES}]|[{_UNSEEN}](?=$|#|[\w.]{{1,80}}=)")


def read_text(path: Path, most_bytes: int = MAX_FILE_BYTES) -> str:
    try:
        # Opening a pipe would wait for its writer.
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{shown(path)} is not a plain file. Save its text in one.")
        if path.stat().st_size > most_bytes:
            raise InputError(f"{shown(path)} is larger than {most_bytes >> 20} MiB. Is it the right file?")
        return decoded(path.read_bytes())
    except OSError as error:
        raise InputError(f"{shown(path)} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{shown(path)}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def culprit(text: str, suspects: re.Pattern[str] = NOT_ASCII) -> str:
    """A sentence to add to a message, or nothing. In a text of several lines, it names the line."""
    if not (match := suspects.search(text)):
        return ""
    where = f"Line {line_at(text, match.start())}" if "\n" in text.strip() else "It"
    name = unicodedata.name(match[0], "control character").lower()
    return f" {where} holds U+{ord(match[0]):04X} ({name}). Type it anew."


def line_at(text: str, index: int) -> int:
    return text.count("\n", 0, index) + 1


def clipped(value: object) -> str:
    return text if len(text := str(value)) <= 200 else f"{text[:60]}..."
