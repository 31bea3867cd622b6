"""Loads a tokenizer, turns texts into documents of ids with it, and counts their special and unknown tokens."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from staffel.data.provenance import TokenizerIdentity
from staffel.data.tokenizer import backends
from staffel.data.tokenizer.files import BYTES, canonical_name
from staffel.data.tokenizer.vocabulary import MAX_VOCAB, WHITE_SPACE, find_vocabulary
from staffel.errors import InputError

# A text with fewer unknown characters than this, such as a lone emoji, is broken only if its block is mostly unknown.
_FEW_CHARACTERS = 20


@dataclass(frozen=True)
class Chat:
    """A tokenizer's chat templates. Its `repr` goes into stored recipes, so no name in it may change."""

    templates: dict[str, str]  # The keys are `default`, and perhaps `tool_use`.
    token_names: dict[str, str]  # `eos_token` and its like.


@dataclass(frozen=True)
class Codec:
    """Encodes texts, and finds the parts of a text that the tokenizer cannot represent."""

    encode: Callable[[list[str]], Sequence[Sequence[int]]]
    unknown_id: int | None = None
    unknown_text: Callable[[str], str] = lambda _: ""  # Returns the parts that become the unknown token.
    dropped_characters: Callable[[str], int] = lambda _: 0  # Counts the characters that become no token at all.


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer with its whole file, so that a job needs neither the internet nor the user's cache."""

    identity: TokenizerIdentity
    definition: bytes
    chat: Chat | None = None  # Only a tokenizer for instruction data has this.

    @cached_property
    def digest(self) -> str:
        """A digest of everything in the tokenizer that decides a text's ids."""
        if self.chat:
            reading = b"" if self.identity.reads_special_tokens else b"special tokens are text"
            return hashlib.sha256(self.definition + repr(self.chat).encode() + reading).hexdigest()
        return hashlib.sha256(self.text_definition).hexdigest()

    @cached_property
    def special_spellings(self) -> list[str]:
        """The spellings of the special tokens. A single character counts as text, even if it is the padding token."""
        if self.identity.kind == BYTES:
            return []
        if self.identity.kind == "sentencepiece":
            model = backends.load_sentencepiece(self.definition, self.identity.name)
            spelling_of = model.id_to_piece
            special = [id_ for id_ in range(model.get_piece_size()) if model.is_control(id_)]
        else:
            spelling_of = self.backend().id_to_token
            special = [id_ for id_, token in self.backend().get_added_tokens_decoder().items() if token.special]
        frame = [spelling_of(id_) or "" for id_ in (self.identity.bos, self.identity.eod) if id_ is not None]
        spellings = {*map(spelling_of, special), *filter(backends.looks_special, frame)}
        return sorted(spelling for spelling in spellings if len(spelling) > 1)

    @cached_property
    def text_definition(self) -> bytes:
        """The tokenizer file for documents, edited to recognise special tokens only with `reads_special_tokens`."""
        reads = self.identity.reads_special_tokens
        if self.identity.kind == "sentencepiece":
            return backends.retype_sentencepiece_pieces(self.definition, self.special_spellings, are_found=reads)
        if reads or not self.special_spellings:
            return self.definition
        return backends.hide_tokens_in_json(self.definition, self.special_spellings)

    def backend(self) -> Any:
        """Return a Hugging Face tokenizer as it was published, which finds special tokens in a text."""
        return backends.load_hugging_face(self.definition, self.identity.name)

    def codec(self) -> Codec:
        """Return the encoder for documents, which adds no special tokens and truncates nothing."""
        if self.identity.kind == BYTES:
            return Codec(lambda texts: [text.encode() for text in texts])
        return self._sentencepiece_codec() if self.identity.kind == "sentencepiece" else self._hugging_face_codec()

    def reporting_errors(self) -> AbstractContextManager[None]:
        """Return a context in which a failure of the library becomes an InputError that names the tokenizer."""
        return backends.as_input_error(f"{self.identity.name} cannot encode the text")

    def _sentencepiece_codec(self) -> Codec:
        model = backends.load_sentencepiece(self.text_definition, self.identity.name)

        def unknown_text(text: str) -> str:
            pieces = zip(model.encode(text), model.encode(text, out_type=str), strict=True)
            return "".join(piece for id_, piece in pieces if id_ == model.unk_id())

        return Codec(lambda texts: model.encode(texts, num_threads=1), model.unk_id(), unknown_text)

    def _hugging_face_codec(self) -> Codec:
        backend = backends.load_hugging_face(self.text_definition, self.identity.name)
        model = json.loads(self.text_definition)["model"]
        unknown_id = backend.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")

        def encode(texts: list[str]) -> list[list[int]]:
            with self.reporting_errors():
                return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]

        def unknown_text(text: str) -> str:
            encoding = backend.encode(text, add_special_tokens=False)
            offsets = zip(encoding.ids, encoding.offsets, strict=True)
            parts = (text[start:end] for id_, (start, end) in offsets if id_ == unknown_id)
            # The unknown token's own spelling is no lost text.
            return "".join(part for part in parts if part.strip() not in self.special_spellings)

        @cache
        def is_dropped(character: str) -> bool:
            tokens = backend.encode(character, add_special_tokens=False).tokens
            is_kept = character.isspace() or character in "".join(tokens)
            return not is_kept and all(map(WHITE_SPACE.fullmatch, tokens))

        def dropped_characters(text: str) -> int:
            return sum(map(text.count, filter(is_dropped, set(text))))

        # Without an unknown token, BPE leaves out what it cannot spell.
        if model.get("type") == "BPE" and unknown_id is None:
            return Codec(encode, dropped_characters=dropped_characters)
        # In GPT-2's descendants, the unknown token may also be the end token, which a text may spell on purpose.
        may_be_meant = unknown_id == self.identity.eod and self.identity.reads_special_tokens
        return Codec(encode, None if may_be_meant else unknown_id, unknown_text)


def load_tokenizer(
    name: str, eod: str | None = None, *, bos: str | bool | None = False, reads_special_tokens: bool = False
) -> Tokenizer:
    """Load a tokenizer. `eod` is a token or an id, in place of its own end token.

    `bos` starts each document: a token or an id, True for the tokenizer's start token, or False for none.
    With None, documents start as the tokenizer itself starts a text.
    """
    vocabulary, name = find_vocabulary(name), canonical_name(name)
    if not 0 < (vocab := max(vocabulary.ids.values(), default=-1) + 1) <= MAX_VOCAB:
        raise InputError(f"{name} has {vocab:,} ids, and a token file takes 1 to {MAX_VOCAB:,}.")
    if eod is None and "eos" not in vocabulary.roles:
        raise InputError(f"{name} has no end token. Name the token or the id that ends a document, with --eod.")

    def resolve(option: str, token: str) -> int:
        if not (int(token) < vocab if token.isdecimal() else token in vocabulary.ids):
            raise InputError(f"{option} {token} is neither a token of {name} nor one of its {vocab:,} ids.")
        return int(token) if token.isdecimal() else vocabulary.ids[token]

    end = vocabulary.roles["eos"] if eod is None else resolve("--eod", eod)
    start = resolve("--bos", bos) if isinstance(bos, str) else None if bos is False else vocabulary.added_bos
    if bos is True and (start := vocabulary.roles.get("bos", start)) is None:
        raise InputError(f"{name} has no start token. Name one after --bos, or leave out --bos.")
    kind, fingerprint = vocabulary.kind, vocabulary.fingerprint
    identity = TokenizerIdentity(name, kind, fingerprint, vocab, end, start, reads_special_tokens=reads_special_tokens)
    return Tokenizer(identity, vocabulary.definition)


@dataclass
class EncodedDocuments:
    ids: list[Sequence[int]] = field(default_factory=list)  # Each document's ids, with its start and end tokens.
    broken: dict[int, str] = field(default_factory=dict)  # Why a text is left out, by its index.
    special_tokens: int = 0  # How often the texts spell a special token.
    unknown_tokens: int = 0


class DocumentEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._identity, self._codec = tokenizer.identity, tokenizer.codec()
        spellings = tokenizer.special_spellings
        self._spelling = backends.pattern_for_tokens(spellings) if spellings else None

    def __call__(self, texts: list[str]) -> EncodedDocuments:
        """Encode a block of texts. A text that gives no ids, or is mostly unknown, is left out."""
        encoded, unknown_id = self._codec.encode(texts), self._codec.unknown_id
        unknown_counts = [0 if unknown_id is None else ids.count(unknown_id) for ids in encoded]
        lost = {}  # Counts characters, not tokens, since a whole Chinese sentence may become one unknown token.
        for index, text in enumerate(texts):
            if dropped := self._codec.dropped_characters(text):
                lost[index] = unknown_counts[index] = dropped
            elif unknown_counts[index]:
                lost[index] = _visible_length(self._codec.unknown_text(text))
        documents = EncodedDocuments(broken=self._mostly_unknown(texts, lost))
        for index, ids in enumerate(encoded):
            if ids and index not in documents.broken:
                documents.ids.append(self._with_start_and_end(ids))
                documents.unknown_tokens += unknown_counts[index]
                documents.special_tokens += len(self._spelling.findall(texts[index])) if self._spelling else 0
        return documents

    def _with_start_and_end(self, ids: Sequence[int]) -> list[int]:
        """Add the end token, and the start token unless the text already spells it."""
        bos, eod = self._identity.bos, self._identity.eod
        return [*ids, eod] if bos in (None, ids[0]) else [bos, *ids, eod]

    def _mostly_unknown(self, texts: list[str], lost: dict[int, int]) -> dict[int, str]:
        """Return the reason for each text that is mostly unknown to the tokenizer, by the text's index."""
        mostly = [index for index in lost if 2 * lost[index] > _visible_length(texts[index])]
        is_block_mostly_lost = mostly and 2 * sum(lost.values()) > sum(map(_visible_length, texts))
        return {
            index: f"{self._identity.name} turns {lost[index]:,} of its {_visible_length(texts[index]):,} characters "
            "into the unknown token or nothing, so such text needs another tokenizer"
            for index in mostly
            if is_block_mostly_lost or lost[index] >= _FEW_CHARACTERS
        }


def _visible_length(text: str) -> int:
    """Count the characters that are not white space."""
    return sum(map(len, text.split()))
