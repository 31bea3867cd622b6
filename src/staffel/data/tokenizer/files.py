"""Finds and reads a tokenizer's files, and says under which name a tokenizer is recorded."""

import os
import re
from pathlib import Path
from typing import Any

from staffel.data.model_files import expand_user, hub_file, local_file
from staffel.errors import InputError
from staffel.text import decoded

BYTES = "bytes"  # The name of the built-in tokenizer, whose ids are a text's UTF-8 bytes.
_MAX_TEMPLATE_BYTES = 1 << 20


def canonical_name(name: str) -> str:
    """Return the name under which a tokenizer is recorded: its real path if it is local, or else the name as given."""
    return os.path.realpath(path) if name != BYTES and (path := expand_user(name)).exists() else name


def file_beside(name: str, file: str) -> Path | None:
    """Return a file from a Hugging Face tokenizer's or model's directory or Hub repository, or None if it has none."""
    path = expand_user(name)
    return local_file(path if path.is_dir() else path.parent, file) if path.exists() else hub_file(name, file)


def read_template(path: Path) -> str:
    """Return a chat template's text, with Unix line endings."""
    try:
        with path.open("rb") as file:
            if len(content := file.read(_MAX_TEMPLATE_BYTES + 1)) > _MAX_TEMPLATE_BYTES:
                raise InputError(f"{path} is no chat template: it has over {_MAX_TEMPLATE_BYTES:,} bytes.")
        return re.sub("\r\n?", "\n", decoded(content))
    except (OSError, UnicodeError) as error:
        raise InputError(f"The chat template {path} cannot be read: {getattr(error, 'strerror', error)}.") from None


def token_names(settings: dict[str, Any]) -> dict[str, str]:
    """Return the special tokens in a tokenizer's settings, by names such as `eos_token`."""
    tokens = {name: value.get("content") if isinstance(value, dict) else value for name, value in settings.items()}
    return {name: token for name, token in tokens.items() if name.endswith("_token") and isinstance(token, str)}
