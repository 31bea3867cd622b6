"""Finds the files of a Hugging Face model or tokenizer, in a directory or on the Hub, and reads its JSON files."""

import importlib.util
import json
import os
import re
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

from staffel.bundled.extras import install_extra
from staffel.errors import InputError, explained, is_lasting
from staffel.spec.loading.text_files import LOOKALIKE, character_hint, read_text

CONFIG = "config.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# The largest tokenizers have some tens of MiB, and so has the index of a model with hundreds of experts.
_MAX_BYTES_BY_NAME, _MAX_JSON_BYTES = {"tokenizer.json": 256 << 20, CONFIG: 16 << 20}, 64 << 20


def expand_user(name: str) -> Path:
    """Return the path with `~` expanded. Unlike `Path.expanduser`, this accepts a `~name` that is no user's."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def is_hub_name(source: str) -> bool:
    return bool(_HUB_NAME.fullmatch(source)) and not Path(source).exists()


def hub_client() -> Any:
    """Return the `huggingface_hub` module, and install it first if this is a clone that lacks it."""
    if not importlib.util.find_spec("huggingface_hub"):
        install_extra("data")
        importlib.invalidate_caches()
    try:
        import huggingface_hub
    except ImportError:
        raise InputError("A model's name needs Staffel's `data` extra.") from None
    return huggingface_hub


def model_file(source: str, name: str) -> Path | None:
    """Return a file of a model, or None if the model has none. `source` is a directory or a name on the Hub."""
    return hub_file(source, name) if is_hub_name(source) else local_file(Path(source), name)


def local_file(directory: Path, file: str) -> Path | None:
    """Return a file of a model's directory, or None if it has none. A broken link or a denied access raises."""
    path = directory / file
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    if path.is_symlink() and not path.exists():
        raise InputError(f"{path} is a link to {path.readlink()}, which is missing. Copy the model with `cp -rL`.")
    return path if path.is_file() else None


def hub_file(name: str, file: str) -> Path | None:
    """Return a file from the Hub or its cache, or None if the model is known to have none. Else raise InputError."""
    client = hub_client()
    try:
        return Path(client.hf_hub_download(name, file))
    except Exception as error:  # The client passes on the errors of its HTTP and Xet libraries.
        # "Not in the cache" wraps the reason why the Hub did not serve the file.
        cause = (error.__cause__ or error) if isinstance(error, client.errors.LocalEntryNotFoundError) else error
    if _http_status(cause) == HTTPStatus.NOT_FOUND and not isinstance(cause, client.errors.RepositoryNotFoundError):
        _cache_absence(name, file)
        return None
    if _is_cached_as_absent(name, file):
        return None
    raise InputError(f"{file} of {name} could not be fetched: {_explain_hub_failure(name, cause)}")


def _http_status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _is_cached_as_absent(name: str, file: str) -> bool:
    """Whether the cache proves that the model has no such file. That the cache lacks the file proves nothing."""
    client = hub_client()
    # Older clients have no list of the model's files, and newer ones raise if they have not cached it.
    with suppress(Exception):
        return file not in {entry.path for entry in client.get_cached_repo_tree(name)}
    with suppress(OSError, ValueError):
        # Every model has a .gitattributes, and only a download of the whole model fetches it.
        is_whole = isinstance(client.try_to_load_from_cache(name, ".gitattributes"), str)
        cached = client.try_to_load_from_cache(name, file)
        return cached is client._CACHED_NO_EXIST or (is_whole and cached is None)
    return False


def _cache_absence(name: str, file: str) -> None:
    """Cache the list of the model's files for offline nodes, since the client does not remember a mirror's 404."""
    if not _is_cached_as_absent(name, file):
        with suppress(Exception), hub_client().utils.disable_progress_bars():
            hub_client().snapshot_download(name, allow_patterns=[CONFIG])  # The client warns if it is to fetch nothing.


def _explain_hub_failure(name: str, error: BaseException) -> str:
    """Return the cause of a failed download, and the way out."""
    errors, status = hub_client().errors, _http_status(error)
    fill_the_cache = f"Run `hf download {name}` on a node with network access, or name the model's directory."
    if isinstance(error, errors.GatedRepoError):
        return "the model is gated. Accept its terms on the Hub, and set HF_TOKEN."
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the Hub has no such model, or it is private. Check the name and HF_TOKEN."
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return f"the Hub denied access (HTTP {status}). Check the name and HF_TOKEN."
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return "the Hub's rate limit is reached (HTTP 429). Try again later, or set HF_TOKEN for a higher limit."
    if status:
        return f"the Hub answered with HTTP {status}. Try again later."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"HF_HUB_OFFLINE is set, and the cache neither has the file nor knows it to be absent. {fill_the_cache}"
    if isinstance(error, OSError) and (error.filename or is_lasting(error)):
        return f"{explained(error)} Check the free space and the permissions in HF_HOME."
    return f"{type(error).__name__}: {str(error).rstrip('.')}. Check the connection. {fill_the_cache}"


def read_settings(path: Path | None) -> dict[str, Any]:
    """Return the object in a JSON file of bounded size, or an empty one if there is no file."""
    if path is None:
        return {}
    text = read_text(path, _MAX_BYTES_BY_NAME.get(path.name, _MAX_JSON_BYTES))
    try:
        if isinstance(content := json.loads(text), dict):
            return content
    except json.JSONDecodeError as error:
        fault, hint = f"line {error.lineno}: {error.msg}", character_hint(text[error.pos : error.pos + 1], LOOKALIKE)
        raise InputError(f"{path} is damaged: it is not a JSON object ({fault}).{hint}") from None
    except (ValueError, RecursionError):
        raise InputError(f"{path} is damaged: a number is too long, or it is nested too deeply.") from None
    raise InputError(f"{path} is damaged: it is not a JSON object.")
