"""Finds the bytes of text that each token stands for. Decoding cannot tell, since a sample may end inside a letter."""

import json
import re
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from staffel.data.corpus.builtin import END_OF_DOCUMENT
from staffel.data.tokenizer.backends import load_hugging_face, load_sentencepiece
from staffel.data.tokenizer.files import BYTES
from staffel.data.tokenizer.vocabulary import Vocabulary
from staffel.errors import InputError

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_PROBE = "one two"
# Byte-level BPE writes the printable Latin-1 bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


@dataclass(frozen=True)
class Spelling:
    """The text of each id. A special token has none, and the unknown token is missing."""

    pieces: dict[int, bytes]
    adds_space: bool = False  # Whether the tokenizer puts a space of its own before a document.

    @classmethod
    def of(cls, vocabulary: Vocabulary, name: str) -> "Spelling":
        """Return a tokenizer's spelling, or raise an InputError if its tokens do not spell out their text."""
        if vocabulary.kind == BYTES:
            return cls({byte: bytes([byte]) for byte in range(256)} | {END_OF_DOCUMENT: b""})
        read = _sentencepiece_pieces if vocabulary.kind == "sentencepiece" else _hugging_face_pieces
        pieces, probe_ids = read(vocabulary, name)
        probe = b"".join(pieces.get(id_, b"?") for id_ in probe_ids)
        if probe.removeprefix(b" ") != _PROBE.encode():
            raise InputError(
                f"the tokens of {name} do not spell out their text, as byte-level BPE and SentencePiece do"
            )
        return cls(pieces, probe.startswith(b" "))

    def after(self, ids: Sequence[int], borders: Container[int | None]) -> list[bytes | None]:
        """Return the text of each id but the first, or None if it is unknown. A document starts after `borders`."""
        texts = [self.pieces.get(id_) for id_ in ids[1:]]
        if not self.adds_space:
            return texts
        return [text and (text.removeprefix(b" ") if id_ in borders else text) for id_, text in zip(ids, texts)]  # noqa: B905


def _sentencepiece_pieces(vocabulary: Vocabulary, name: str) -> tuple[dict[int, bytes], list[int]]:
    model = load_sentencepiece(vocabulary.definition, name)
    pieces = {
        id_: b"" if model.is_control(id_) else _metaspace_bytes(piece)
        for piece, id_ in vocabulary.ids.items()
        if not model.is_unknown(id_)
    }
    return pieces, model.encode(_PROBE)


def _hugging_face_pieces(vocabulary: Vocabulary, name: str) -> tuple[dict[int, bytes], list[int]]:
    content = json.loads(vocabulary.definition)
    is_byte_level = '"ByteLevel"' in json.dumps([content.get("pre_tokenizer"), content.get("decoder")])
    spell: Callable[[str], bytes] = _byte_level_bytes if is_byte_level else _metaspace_bytes
    pieces = {
        id_: b"" if id_ in vocabulary.special_ids else token.encode() if id_ in vocabulary.added_ids else spell(token)
        for token, id_ in vocabulary.ids.items()
    }
    # Byte-level BPE spells everything. Its unknown token, if it names one, is often the end token.
    if not is_byte_level:
        pieces.pop(vocabulary.ids.get(content["model"].get("unk_token"), content["model"].get("unk_id")), None)
    return pieces, load_hugging_face(vocabulary.definition, name).encode(_PROBE, add_special_tokens=False).ids


def _byte_level_bytes(token: str) -> bytes:
    if set(token) <= _BYTE_OF_CHARACTER.keys():
        return bytes(_BYTE_OF_CHARACTER[character] for character in token)
    return token.encode()


def _metaspace_bytes(piece: str) -> bytes:
    match = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(match[1]) if match else piece.replace("\u2581", " ").encode()
