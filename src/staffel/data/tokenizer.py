"""Tokenizers: Hugging Face's, SentencePiece's, and bytes. Each library is imported only for its own kind."""

import hashlib
import importlib
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

from staffel.data.corpus.builtin import END_OF_DOCUMENT
from staffel.data.model_files import hub_file, local_file, read_settings
from staffel.data.provenance import Identity
from staffel.data.special_tokens import CONTROL, USER_DEFINED, hidden_in_json, is_marker, retyped_in_sentencepiece
from staffel.errors import InputError
from staffel.text import decoded

BYTES = "bytes"
# The first of these files that names a special token decides.
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
_MOST_BYTES, _MOST_TEMPLATE_BYTES, _MOST_IDS = 1 << 28, 1 << 20, 1 << 31
# As itself, and as SentencePiece, byte-level BPE and byte fallback spell it.
_WHITE_SPACE = re.compile(r"[\s\u2581\u0120\u010a\u010d\u0109]+|<0x(0A|0D|09|20)>")
Encode = Callable[[list[str]], Sequence[Sequence[int]]]


@dataclass(frozen=True)
class Chat:
    templates: dict[str, str]  # Under `default`, and perhaps `tool_use`.
    token_names: dict[str, str]  # `eos_token` and its like.


@dataclass(frozen=True)
class Tokenizer:
    """It holds the tokenizer's whole file, so that a job needs neither the internet nor the user's cache."""

    identity: Identity
    definition: bytes
    chat: Chat | None = None  # Set for instruction data.

    @cached_property
    def digest(self) -> str:
        """Of all in the tokenizer that decides a text's ids."""
        if self.chat:
            reading = b"" if self.identity.reads_special_tokens else b"special tokens are text"
            return hashlib.sha256(self.definition + repr(self.chat).encode() + reading).hexdigest()
        return hashlib.sha256(self.text_definition).hexdigest()

    @cached_property
    def special_spellings(self) -> list[str]:
        """The spellings of the special tokens. A single character is text, also where a tokenizer pads with it."""
        if self.identity.kind == BYTES:
            return []
        if self.identity.kind == "sentencepiece":
            model = _sentencepiece(self.definition, self.identity.name)
            spelling_of = model.id_to_piece
            special = [id_ for id_ in range(model.get_piece_size()) if model.is_control(id_)]
        else:
            spelling_of = self.backend().id_to_token
            special = [id_ for id_, token in self.backend().get_added_tokens_decoder().items() if token.special]
        frame = [spelling_of(id_) or "" for id_ in (self.identity.bos, self.identity.eod) if id_ is not None]
        return sorted(each for each in {*map(spelling_of, special), *filter(is_marker, frame)} if len(each) > 1)

    @cached_property
    def text_definition(self) -> bytes:
        """The definition that encodes documents. It finds special tokens in them only if the identity says so."""
        reads = self.identity.reads_special_tokens
        if self.identity.kind == "sentencepiece":
            types = (CONTROL, USER_DEFINED) if reads else (USER_DEFINED, CONTROL)
            return retyped_in_sentencepiece(self.definition, self.special_spellings, *types)
        if reads or not self.special_spellings:
            return self.definition
        return hidden_in_json(self.definition, self.special_spellings)

    def backend(self) -> Any:
        """Return a Hugging Face tokenizer as it was published, which finds special tokens in a text."""
        return _hugging_face(self.definition, self.identity.name)

    def codec(self) -> "Codec":
        """Return what turns texts into ids. It adds no special tokens, and cuts nothing off."""
        if self.identity.kind == BYTES:
            return Codec(lambda texts: [text.encode() for text in texts])
        return self._sentencepiece_codec() if self.identity.kind == "sentencepiece" else self._hugging_face_codec()

    def at_work(self) -> AbstractContextManager[None]:
        return _blaming(f"{self.identity.name} cannot encode the text")

    def _sentencepiece_codec(self) -> "Codec":
        model = _sentencepiece(self.text_definition, self.identity.name)

        def unknown_text(text: str) -> str:
            pieces = zip(model.encode(text), model.encode(text, out_type=str), strict=True)
            return "".join(piece for id_, piece in pieces if id_ == model.unk_id())

        return Codec(lambda texts: model.encode(texts, num_threads=1), model.unk_id(), unknown_text)

    def _hugging_face_codec(self) -> "Codec":
        backend = _hugging_face(self.text_definition, self.identity.name)
        model = json.loads(self.text_definition)["model"]
        unknown_id = backend.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")

        def encode(texts: list[str]) -> list[list[int]]:
            with self.at_work():
                return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]

        def unknown_text(text: str) -> str:
            encoding = backend.encode(text, add_special_tokens=False)
            places = zip(encoding.ids, encoding.offsets, strict=True)
            parts = (text[start:end] for id_, (start, end) in places if id_ == unknown_id)
            # The unknown token's own spelling is no lost text.
            return "".join(part for part in parts if part.strip() not in self.special_spellings)

        @cache
        def is_dropped(character: str) -> bool:
            tokens = backend.encode(character, add_special_tokens=False).tokens
            is_kept = character.isspace() or character in "".join(tokens)
            return not is_kept and all(map(_WHITE_SPACE.fullmatch, tokens))

        def dropped_characters(text: str) -> int:
            return sum(map(text.count, filter(is_dropped, set(text))))

        # Without an unknown token, BPE leaves out what it cannot spell.
        if model.get("type") == "BPE" and unknown_id is None:
            return Codec(encode, dropped_characters=dropped_characters)
        # In GPT-2's descendants, one token may stand for the unknown and end documents.
        may_be_meant = unknown_id == self.identity.eod and self.identity.reads_special_tokens
        return Codec(encode, None if may_be_meant else unknown_id, unknown_text)


@dataclass(frozen=True)
class Codec:
    encode: Encode
    unknown_id: int | None = None
    unknown_text: Callable[[str], str] = lambda _: ""  # Returns what of a text becomes the unknown token.
    dropped_characters: Callable[[str], int] = lambda _: 0  # Counts those that become no token at all.


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer as it was found: its file, its ids, and the roles that it gives them."""

    kind: str
    definition: bytes
    ids: dict[str, int]
    roles: dict[str, int]  # Under `eos` and `bos`.
    added_bos: int | None = None  # The start token that the tokenizer itself puts before a text.
    added_ids: frozenset[int] = frozenset()  # The tokens that were added to the trained ones.
    special_ids: frozenset[int] = frozenset()  # Those of them that are no text.

    @cached_property
    def fingerprint(self) -> str:
        """A digest of what each id means, and so the same for every file format and library version."""
        pairs = sorted(self.ids.items(), key=lambda pair: pair[::-1])
        return hashlib.sha256(json.dumps(pairs).encode()).hexdigest()[:20]

    def is_white_space(self, id_: int) -> bool:
        return id_ in self._white_space

    @cached_property
    def _white_space(self) -> set[int]:
        return {id_ for token, id_ in self.ids.items() if _WHITE_SPACE.fullmatch(token)}


def load_tokenizer(
    name: str, eod: str | None = None, *, bos: str | bool | None = False, reads_special_tokens: bool = False
) -> Tokenizer:
    """Load a tokenizer. `eod` is a token or an id, in place of its own end token.

    `bos` starts each document: a token or an id, True for the tokenizer's start token, or False for none.
    With None, documents start as the tokenizer itself starts a text.
    """
    found, name = find_vocabulary(name), canonical_name(name)
    if not 0 < (vocab := max(found.ids.values(), default=-1) + 1) <= _MOST_IDS:
        raise InputError(f"{name} has {vocab:,} ids, and a token file takes 1 to {_MOST_IDS:,}.")
    if eod is None and "eos" not in found.roles:
        raise InputError(f"{name} has no end token. Name the token or the id that ends a document, with --eod.")

    def id_of(option: str, token: str) -> int:
        if not (int(token) < vocab if token.isdecimal() else token in found.ids):
            raise InputError(f"{option} {token} is neither a token of {name} nor one of its {vocab:,} ids.")
        return int(token) if token.isdecimal() else found.ids[token]

    end = found.roles["eos"] if eod is None else id_of("--eod", eod)
    start = id_of("--bos", bos) if isinstance(bos, str) else None if bos is False else found.added_bos
    if bos is True and (start := found.roles.get("bos", start)) is None:
        raise InputError(f"{name} has no start token. Name one after --bos, or leave that out.")
    identity = Identity(name, found.kind, found.fingerprint, vocab, end, start, None, reads_special_tokens)
    return Tokenizer(identity, found.definition)


def file_beside(name: str, file: str) -> Path | None:
    """One of a Hugging Face tokenizer's or model's files, from its directory or from the Hub."""
    path = expanded(name)
    return local_file(path if path.is_dir() else path.parent, file) if path.exists() else hub_file(name, file)


def read_template(path: Path) -> str:
    try:
        with path.open("rb") as file:
            if len(content := file.read(_MOST_TEMPLATE_BYTES + 1)) > _MOST_TEMPLATE_BYTES:
                raise InputError(f"{path} is no chat template: it has over {_MOST_TEMPLATE_BYTES:,} bytes.")
        return re.sub("\r\n?", "\n", decoded(content))
    except (OSError, UnicodeError) as error:
        raise InputError(f"The chat template {path} cannot be read: {getattr(error, 'strerror', error)}.") from None


def token_names(settings: dict[str, Any]) -> dict[str, str]:
    tokens = {name: it.get("content") if isinstance(it, dict) else it for name, it in settings.items()}
    return {name: token for name, token in tokens.items() if name.endswith("_token") and isinstance(token, str)}


def canonical_name(name: str) -> str:
    return os.path.realpath(path) if name != BYTES and (path := expanded(name)).exists() else name


def expanded(name: str) -> Path:
    """pathlib's own raises for a `~name` that is no user's."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"This needs {name}. Install Staffel with its `data` extra.") from None


def find_vocabulary(name: str) -> Vocabulary:
    if name == BYTES:
        return Vocabulary(BYTES, b"", {f"<{id_}>": id_ for id_ in range(END_OF_DOCUMENT + 1)}, {"eos": END_OF_DOCUMENT})
    path = expanded(name)
    if path.is_file() and not _definition_in(path).lstrip(b" \r\n\t").startswith(b"{"):
        return _from_sentencepiece(path)
    if path.is_file():
        return _from_hugging_face(
            name, lambda file: path if file == "tokenizer.json" else local_file(path.parent, file)
        )
    if path.is_dir():
        return _from_hugging_face(name, lambda file: local_file(path, file))
    if name.startswith(("/", ".", "~")) or name.lower().endswith((".json", ".model")) or name.count("/") > 1:
        raise InputError(f"There is no tokenizer at {name}.")
    return _from_hugging_face(name, lambda file: hub_file(name, file))


def _definition_in(path: Path) -> bytes:
    """Text comes as plain UTF-8."""
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(f"{path} is too large for a tokenizer, which may have {_MOST_BYTES:,} bytes. Check the name.")
    content = path.read_bytes()
    with suppress(UnicodeError):
        return decoded(content).encode()
    return content


def _from_sentencepiece(path: Path) -> Vocabulary:
    model = _sentencepiece(definition := path.read_bytes(), str(path))
    ids = {piece: id_ for id_, piece in enumerate(model.id_to_piece(list(range(model.get_piece_size()))))}
    roles = {name: id_ for name, id_ in (("eos", model.eos_id()), ("bos", model.bos_id())) if id_ >= 0}
    special = frozenset(id_ for piece, id_ in ids.items() if model.is_control(id_) or is_marker(piece))
    # SentencePiece adds nothing by itself. In a Hugging Face model's directory, the settings may ask for it.
    settings = read_settings(local_file(path.parent, _SETTINGS[0]) if path.name == "tokenizer.model" else None)
    adds_bos = settings.get("add_bos_token", str(settings.get("tokenizer_class")).startswith("LlamaTokenizer"))
    return Vocabulary("sentencepiece", definition, ids, roles, roles.get("bos") if adds_bos else None, special, special)


def _from_hugging_face(name: str, find: Callable[[str], Path | None]) -> Vocabulary:
    if (path := find("tokenizer.json")) is None:
        raise InputError(
            f"{name} gives no tokenizer.json. Check the name. "
            f"Or name a SentencePiece .model file, or `{BYTES}`. An older tokenizer gets that file from "
            "transformers' `AutoTokenizer.from_pretrained(NAME).save_pretrained(DIRECTORY)`."
        )
    definition = _definition_in(path)
    backend = _hugging_face(definition, name)
    ids = backend.get_vocab(with_added_tokens=True)
    special: dict[str, int] = {}
    for file in _SETTINGS:
        if len(special) < 2 and (path := find(file)):
            special = _special_ids(path, ids) | special
    with _blaming(f"{name} cannot encode the text"):
        added_bos = _added_bos(backend, read_settings(find(_SETTINGS[0])), special.get("bos"))
    added = backend.get_added_tokens_decoder()
    special_ids = frozenset({id_ for id_, token in added.items() if token.special} | {*special.values()})
    return Vocabulary("huggingface", definition, ids, special, added_bos, special_ids | {*added}, special_ids)


def frame_of(definition: bytes, name: str) -> tuple[list[int], list[int]]:
    """Return the ids that a tokenizer.json puts before and after a text."""
    ids = _hugging_face(definition, name).post_process(_stand_in()).ids
    return ids[: ids.index(_MOST_IDS)], ids[ids.index(_MOST_IDS) + 1 :]


def _stand_in() -> Any:
    """Return an encoded text of one id that no tokenizer has."""
    text = library("tokenizers").Encoding()
    text.pad(1, pad_id=_MOST_IDS)
    return text


def _added_bos(backend: Any, settings: dict[str, Any], bos: int | None) -> int | None:
    """Return the start token that a Hugging Face tokenizer puts before a text, if it does.

    An encoder's `[CLS] A [SEP] B [SEP]`, as in BERT and XLM-R, frames an input to classify, and starts no text.
    """
    text = _stand_in()
    single, pair = backend.post_process(text).ids, backend.post_process(text, text).ids
    if single[0] == _MOST_IDS:
        return bos if settings.get("add_bos_token") is True else None
    is_framed_once = single[-1] != _MOST_IDS and pair.count(single[0]) == 1
    is_declared = settings.get("bos_token") and not settings.get("cls_token")
    return None if is_framed_once and not is_declared else int(single[0])


def _special_ids(path: Path, ids: dict[str, int]) -> dict[str, int]:
    settings, found = read_settings(path), {}
    for role in ("eos", "bos"):
        token, number = settings.get(f"{role}_token"), settings.get(f"{role}_token_id")
        token = token.get("content") if isinstance(token, dict) else token
        number = number[0] if isinstance(number, list) and number else number
        id_ = ids[token] if isinstance(token, str) and token in ids else number
        if isinstance(id_, int) and 0 <= id_ < len(ids):
            found[role] = id_
    return found


def _sentencepiece(definition: bytes, name: str) -> Any:
    try:
        return library("sentencepiece").SentencePieceProcessor(model_proto=definition or b"?")
    except (RuntimeError, OSError):
        raise InputError(f"{name} is neither a SentencePiece model nor a tokenizer.json.") from None


@contextmanager
def _blaming(fault: str) -> Iterator[None]:
    """`tokenizers` raises plain exceptions, and for a panic one that is no `Exception` and cannot be imported."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:
        raise InputError(f"{fault}: {error}") from None


@lru_cache(2)
def _hugging_face(definition: bytes, name: str) -> Any:
    # There is one process a core, so its own threads would only be in the way.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    tokenizers = library("tokenizers")
    with _blaming(f"{name} is not a tokenizer.json that can be loaded"):
        backend = tokenizers.Tokenizer.from_buffer(definition)
    # Many files ask for these, for use at inference. Dropout would give other tokens each time.
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    return backend
