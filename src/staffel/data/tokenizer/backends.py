"""Loads a tokenizer's definition into Hugging Face's `tokenizers` or into SentencePiece, each imported on demand."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from staffel.bundled.extras import import_data_library
from staffel.errors import InputError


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

    The library raises plain exceptions, and for a panic one that is no `Exception` and cannot be imported.
    """
    try:
        yield
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:
        raise InputError(f"{message}: {error}") from None
