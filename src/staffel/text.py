"""Turns bytes into text. The standard library tells UTF-8, UTF-16 and UTF-32 apart by the first four bytes.

It goes by the byte-order mark, which is dropped. Without a mark, a NUL in the first two bytes means UTF-16 or UTF-32.
"""

import io
import json
from typing import Any


def decoded(content: bytes) -> str:
    """Return the text of a whole file, or raise UnicodeDecodeError."""
    return content.decode(json.detect_encoding(content))


def decoded_stream(stream: Any, errors: str) -> io.TextIOWrapper:
    """Read a buffered binary stream as text, in which every line ends with a line feed. `errors` is as for `open`."""
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors)
