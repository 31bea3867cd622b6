"""Turns a SentencePiece model into a tokenizer.json that gives the same ids."""

import base64
import struct
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from staffel.errors import InputError

_SPACE = "\u2581"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_SPECIAL = (_UNKNOWN, _CONTROL)
_UNIGRAM, _BPE = 1, 2
# SentencePiece never matches a control or byte piece in a text. With this score, a tokenizer.json does not either.
_NEVER = -1e4


@dataclass(frozen=True)
class _Piece:
    text: str
    score: float
    kind: int


def tokenizer_json(definition: bytes, name: str) -> dict[str, Any]:
    """Return the tokenizer.json of a model. The numbers here are those of the fields in sentencepiece_model.proto."""
    proto = _fields(definition)
    pieces = [_piece(_fields(message)) for message in proto[1]]
    trainer, normalizer = (_fields(b"".join(proto[number])) for number in (2, 3))
    algorithm, byte_fallback = _last(trainer, 3, _UNIGRAM), bool(_last(trainer, 35, 0))
    has_prefix, collapses = bool(_last(normalizer, 3, 1)), bool(_last(normalizer, 4, 1))
    is_bpe = algorithm == _BPE
    obstacles = {
        "a word or character model": algorithm not in (_UNIGRAM, _BPE),
        "treat_whitespace_as_suffix": _last(trainer, 24, 0),
        "escape_whitespaces=false": not _last(normalizer, 5, 1),
        "unused pieces in BPE": is_bpe and any(piece.kind == _UNUSED for piece in pieces),
    }
    if obstacle := next((what for what, is_there in obstacles.items() if is_there), None):
        raise InputError(f"{name} has {obstacle}, which a tokenizer.json cannot express. Export with --no-tokenizer.")
    decoders = [_replace({"String": _SPACE}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * has_prefix
    special = [special_token_entry(id_, piece.text) for id_, piece in enumerate(pieces) if piece.kind in _SPECIAL]
    return {
        "version": "1.0",
        "added_tokens": special,
        "normalizer": _normalizer(_last(normalizer, 2, b""), has_prefix=has_prefix, collapses=collapses),
        "pre_tokenizer": _whole_symbols(pieces) if is_bpe else _broken_controls(pieces, byte_fallback=byte_fallback),
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": (_bpe if is_bpe else _unigram)(pieces) | {"byte_fallback": byte_fallback},
    }


def is_plain_unigram(definition: bytes) -> bool:
    """Return whether a SentencePiece model is a unigram model without byte fallback that strips surrounding spaces."""
    trainer, normalizer = (_fields(b"".join(_fields(definition)[number])) for number in (2, 3))
    return bool(_last(trainer, 3, _UNIGRAM) == _UNIGRAM and not _last(trainer, 35, 0) and _last(normalizer, 4, 1))


def special_token_entry(id_: int, text: str) -> dict[str, Any]:
    """Return an entry of `added_tokens` for a special token."""
    switches = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": id_, "content": text, **switches, "special": True}


def _normalizer(table: bytes, *, has_prefix: bool, collapses: bool) -> dict[str, Any]:
    """Return SentencePiece's normalisation. Metaspace would leave out the prefix where the text starts with a space."""
    steps = [
        (table, {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}),
        (has_prefix, {"type": "Prepend", "prepend": " "}),
        (collapses, _replace({"Regex": " {2,}"}, " ")),
        (collapses and not has_prefix, _replace({"Regex": r"\A "}, "")),
        (True, _replace({"String": " "}, _SPACE)),
        (collapses, _replace({"Regex": rf"{_SPACE}+\z"}, "")),
    ]
    return {"type": "Sequence", "normalizers": [step for is_wanted, step in steps if is_wanted]}


def _replace(pattern: dict[str, str], content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": pattern, "content": content}


def _unigram(pieces: list[_Piece]) -> dict[str, Any]:
    def score(piece: _Piece) -> float:
        if piece.kind == _USER_DEFINED:
            return 0.1 * (len(piece.text.encode()) - 1)
        return piece.score if piece.kind == _NORMAL else _NEVER

    unknown = next(id_ for id_, piece in enumerate(pieces) if piece.kind == _UNKNOWN)
    return {"type": "Unigram", "unk_id": unknown, "vocab": [[piece.text, score(piece)] for piece in pieces]}


def _bpe(pieces: list[_Piece]) -> dict[str, Any]:
    """Return a BPE model with SentencePiece's merges: any two neighbours that make a piece, the best piece first."""
    normal = sorted((piece for piece in pieces if piece.kind == _NORMAL), key=lambda piece: -piece.score)
    known = {piece.text for piece in normal}
    splits = ((piece.text[:cut], piece.text[cut:]) for piece in normal for cut in range(len(piece.text) - 1, 0, -1))
    return {
        "type": "BPE",
        "unk_token": next(piece.text for piece in pieces if piece.kind == _UNKNOWN),
        "fuse_unk": True,
        "ignore_merges": any(piece.kind == _USER_DEFINED for piece in pieces),
        "vocab": {piece.text: id_ for id_, piece in enumerate(pieces)},
        "merges": [f"{left} {right}" for left, right in splits if left in known and right in known],
    }


def _whole_symbols(pieces: list[_Piece]) -> dict[str, Any] | None:
    """Return a pre-tokenizer that keeps user-defined symbols whole. As added tokens, each would get a prefix."""
    symbols = sorted((piece.text for piece in pieces if piece.kind == _USER_DEFINED), key=len, reverse=True)
    return _split([_literal(symbol) for symbol in symbols], "Isolated")


def _broken_controls(pieces: list[_Piece], *, byte_fallback: bool) -> dict[str, Any] | None:
    """Return a pre-tokenizer that keeps control pieces from matching in a text.

    An unknown letter scores below any piece, so a control piece would still win there. Its text is therefore split
    next to such a letter, where no other piece can span the cut.
    """
    letters = {piece.text for piece in pieces if piece.kind in (_NORMAL, _USER_DEFINED)}
    patterns = []
    for text in (piece.text for piece in pieces if piece.kind not in (_NORMAL, _USER_DEFINED)):
        unknowns = [sum(letter not in letters for letter in text[cut - 1 : cut + 1]) for cut in range(1, len(text))]
        # Without byte fallback, two unknown letters in a row make one token, which must not be split.
        if cut := next((cut for cut, count in enumerate(unknowns, 1) if count == 1 or (count and byte_fallback)), 0):
            patterns.append(f"{_literal(text[:cut])}(?={_literal(text[cut:])})")
    return _split(patterns, "MergedWithPrevious")


def _split(patterns: list[str], behavior: str) -> dict[str, Any] | None:
    step = {"type": "Split", "pattern": {"Regex": "|".join(patterns)}, "behavior": behavior, "invert": False}
    return step if patterns else None


def _literal(text: str) -> str:
    return "".join(f"\\x{{{ord(letter):x}}}" for letter in text)


def _piece(fields: dict[int, list[Any]]) -> _Piece:
    return _Piece(fields[1][-1].decode(), struct.unpack("<f", _last(fields, 2, bytes(4)))[0], _last(fields, 3, _NORMAL))


def _last(fields: dict[int, list[Any]], number: int, default: Any) -> Any:
    return fields[number][-1] if fields[number] else default


def _fields(message: bytes) -> dict[int, list[Any]]:
    """Decode a protocol buffer's fields. SentencePiece's own classes need a protobuf of just the right version."""
    fields: dict[int, list[Any]] = defaultdict(list)
    place = 0
    while place < len(message):
        tag, place = _varint(message, place)
        value: Any
        if tag & 7 == 0:
            value, place = _varint(message, place)
        else:
            size, place = _varint(message, place) if tag & 7 == 2 else (8 if tag & 7 == 1 else 4, place)
            value, place = message[place : place + size], place + size
        fields[tag >> 3].append(value)
    return fields


def _varint(message: bytes, place: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        byte, place = message[place], place + 1
        value, shift = value | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            return value, place
