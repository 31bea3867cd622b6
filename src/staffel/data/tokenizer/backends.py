"""Loads a tokenizer's definition into `tokenizers` or SentencePiece, and edits which special tokens it finds."""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from staffel.bundled.extras import import_data_library
from staffel.errors import InputError

# Piece types of sentencepiece_model.proto. SentencePiece matches user-defined pieces in a text, never control pieces.
_CONTROL, _USER_DEFINED = b"\x03", b"\x04"
# Unicode reserves U+FDD0 and U+FDD1 for a program's own use, so no text holds this name.
_HIDDEN_NAME = "\ufdd0\ufdd1{}\ufdd1\ufdd0"


@lru_cache(2)
def load_hugging_face(definition: bytes, name: str) -> Any:
    # There is one process for each core, so the library's own threads would only compete with them.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    tokenizers = import_data_library("tokenizers")
    with as_input_error(f"{name} is not a tokenizer.json that can be loaded"):
        backend = tokenizers.Tokenizer.from_buffer(definition)
    # Many files ask for truncation and padding, for inference. Dropout would give other tokens each time.
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    return backend


def load_sentencepiece(definition: bytes, name: str) -> Any:
    try:
        return import_data_library("sentencepiece").SentencePieceProcessor(model_proto=definition or b"?")
    except (RuntimeError, OSError):
        raise InputError(f"{name} is neither a SentencePiece model nor a tokenizer.json.") from None


@contextmanager
def as_input_error(message: str) -> Iterator[None]:
    """Turn any failure of `tokenizers` into an InputError that starts with `message`.

    The library raises plain exceptions. A Rust panic raises a `BaseException` whose class cannot be imported.
    """
    try:
        yield
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:
        raise InputError(f"{message}: {error}") from None


def looks_special(token: str) -> bool:
    """Whether a token looks like `<EOD>` or `[SEP]`. A line feed may end documents too, and is still text."""
    return bool(re.fullmatch(r"<(?!0x..>).+>|\[.+\]", token))


def pattern_for_tokens(spellings: Iterable[str]) -> re.Pattern[str]:
    """Return the pattern that finds any of these tokens in a text, the longest first."""
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def hide_tokens_in_json(definition: bytes, spellings: Collection[str]) -> bytes:
    """Return a tokenizer.json in which these tokens have names that no text holds.

    The library's `encode_special_tokens` is not enough: XLM-R's and T5's models also have `</s>` as a piece.
    """
    content = json.loads(definition)
    names = {spelling: _HIDDEN_NAME.format(number) for number, spelling in enumerate(sorted(spellings))}
    for token in content.get("added_tokens") or ():
        if token["content"] in names:
            token.update(content=names[token["content"]], normalized=False)
    _rename_pieces(content["model"], names)
    return json.dumps(content, ensure_ascii=False).encode()


def retype_sentencepiece_pieces(definition: bytes, pieces: Iterable[str], *, are_found: bool) -> bytes:
    """Return a SentencePiece model that does, or does not, find these special pieces in a text."""
    old_type, new_type = (_CONTROL, _USER_DEFINED) if are_found else (_USER_DEFINED, _CONTROL)
    for piece in map(str.encode, pieces):
        # A piece is stored as its text, perhaps a score of four bytes, and its type.
        stored = re.escape(piece) + rb"(?:\x15.{4})?\x18"
        size = re.escape(bytes([len(piece)] if len(piece) < 128 else [len(piece) & 127 | 128, len(piece) >> 7]))
        pattern = rb"(\n" + size + stored + b")" + old_type
        definition = re.sub(pattern, rb"\g<1>" + new_type, definition, count=1, flags=re.DOTALL)
    return definition


def _rename_pieces(model: dict[str, Any], names: dict[str, str]) -> None:
    if isinstance(model["vocab"], list):
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {names.get(piece, piece): id_ for piece, id_ in model["vocab"].items()}
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        prefix = model.get("continuing_subword_prefix") or ""
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [
            [left, right]
            for left, right in pairs
            if names.keys().isdisjoint((left, right, left + right.removeprefix(prefix)))
        ]
