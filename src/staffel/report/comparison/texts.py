"""Reads the text behind validated tokens, so that runs with different tokenizers can be compared in bits per byte."""

import hashlib
import itertools
import math
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from staffel.convert.hugging_face.tokenizer_files import stored_directory
from staffel.data.corpus.datasets import Dataset, Shard, with_moved_files
from staffel.data.corpus.packing import PackedExamples
from staffel.data.corpus.validation_samples import ValidationSamples
from staffel.data.tokenfile import ANSWER_BIT, TokenFile
from staffel.data.tokenizer.spelling import Spelling
from staffel.data.tokenizer.vocabulary import find_vocabulary
from staffel.errors import InputError, StaffelError
from staffel.report.comparison.validated_data import ValidatedData

# A corpus is recognised by the starts of a few documents in a few shards.
_SHARD_SIZES, _DOCUMENTS, _TOKENS, _BYTES, _LETTERS = 4, 16, 4096, 1024, 48
_BEFORE_TEXT = -1  # Stands for the token before a span.


@dataclass(frozen=True)
class ValidatedText:
    """The text of one dataset's validation samples. The digests do not depend on the tokenizer."""

    tokens: int  # Those whose loss counts.
    bytes: int  # What these tokens spell.
    corpus: str  # Of the dataset's letters and digits, which survive a tokenizer's normalisation.
    wording: str  # Of the same documents, byte for byte.
    held_out: str | None  # Of all held-out text, if all of it is validated.

    def bits_per_byte(self, nats_per_token: float) -> float:
        return nats_per_token * self.tokens / self.bytes / math.log(2)


class TextReader:
    """Reads each distinct set of validation samples once, however many runs share it."""

    def __init__(self) -> None:
        self._texts: dict[object, ValidatedText] = {}
        self._spellings: dict[object, Spelling] = {}
        self._faults: dict[ValidatedData, str] = {}
        self._missing: dict[str, str] = {}  # Why a tokenizer cannot be loaded. Asking the Hub again would take long.

    def text(self, data: ValidatedData) -> ValidatedText | None:
        """Return the text, or None if it is unknown. `fault` then says why."""
        key = data.samples, data.tokenizer_key
        if key not in self._texts and data not in self._faults:
            try:
                self._texts[key] = _Reader(data, self._spelling(data)).text()
            except (OSError, StaffelError) as error:
                self._faults[data] = str(error).rstrip(".")
        return self._texts.get(key)

    def fault(self, data: ValidatedData) -> str | None:
        return None if self.text(data) else self._faults[data]

    def _spelling(self, data: ValidatedData) -> Spelling:
        if data.tokenizer_key not in self._spellings:
            self._spellings[data.tokenizer_key] = _find_spelling(data, self._missing)
        return self._spellings[data.tokenizer_key]


def _find_spelling(data: ValidatedData, missing: dict[str, str]) -> Spelling:
    """Load the run's tokenizer: the run's own copy if that is the recorded one, or else by its name."""
    recorded, fault = data.tokenizer, "its token files record no tokenizer, and its spec has no data.tokenizer"
    places = [str(stored_directory(data.run)), recorded.name] if recorded else []
    for place in filter(None, [*places, data.spec.data.tokenizer]):
        if place in missing:
            fault = missing[place]
            continue
        try:
            vocabulary = find_vocabulary(place)
        except InputError as error:
            fault = missing[place] = str(error)
            continue
        if not recorded or vocabulary.fingerprint == recorded.fingerprint:
            return Spelling.of(vocabulary, recorded.name if recorded else place)
        fault = f"{place} is no longer the tokenizer that made its token files"
    raise InputError(fault)


class _Reader:
    def __init__(self, data: ValidatedData, spelling: Spelling) -> None:
        self._data, self._dataset, recorded = data, _located(data), data.tokenizer
        self._eod = recorded.eod if recorded else data.spec.data.eod
        self._borders = [_BEFORE_TEXT, self._eod, recorded.bos if recorded else None]
        # The token that ends a document is no part of the text, unless it is a common one such as the line feed.
        is_marker = self._eod is not None and spelling.pieces.get(self._eod, b"").startswith((b"<", b"["))
        self._spelling = replace(spelling, pieces=spelling.pieces | {self._eod or 0: b""}) if is_marker else spelling
        self._borders += [id_ for id_, text in spelling.pieces.items() if not text] if self._eod is None else []

    def text(self) -> ValidatedText:
        tokens = size = 0
        for texts in self._validated_texts():
            if None in texts:
                raise InputError(f"the validation samples of {self._dataset.name} hold the unknown token")
            tokens, size = tokens + len(texts), size + sum(map(len, filter(None, texts)))
        if not size:
            raise InputError(f"the validation samples of {self._dataset.name} hold no text")
        files = [shard.file for shard in self._dataset.shards]
        sizes = sorted(file.sequences for file in files)
        smallest = sorted(set(sizes))[:_SHARD_SIZES]
        starts = [self._document_starts(file) for file in files if file.sequences in smallest]
        corpus = _digest([sizes, sorted([_letters(text) for text in shard] for shard in starts)])
        wording = _digest(sorted([text.lstrip()[:_BYTES] for text in shard] for shard in starts))
        held_out = _digest(sorted(map(self._held_out_digest, self._dataset.shards))) if self._data.is_whole else None
        return ValidatedText(tokens, size, corpus, wording, held_out)

    def _validated_texts(self) -> Iterator[list[bytes | None]]:
        """Yield, for each sample, the text of each token whose loss counts."""
        spec = self._data.spec
        samples = ValidationSamples(spec, self._dataset)
        for window in map(samples.window, range(samples.count)):
            if isinstance(samples.stream, PackedExamples):
                sample = samples.stream.sample(window, spec.model.vocab)
                ids, counts = sample.ids.tolist(), sample.is_answer[1:].tolist()
            else:
                ids = samples.stream.window(window, spec.model.vocab).tolist()
                counts = [spec.train.eod_loss or id_ != spec.data.eod for id_ in ids[:-1]]
            yield list(itertools.compress(self._spelling.after(ids, self._borders), counts))

    def _document_starts(self, file: TokenFile) -> list[bytes]:
        count = file.document_count()
        chosen = sorted({count * number // _DOCUMENTS for number in range(_DOCUMENTS)})
        spans = zip(file.document_starts(chosen), file.document_starts(one + 1 for one in chosen), strict=True)
        return [self._spelt(file, start, min(end, start + _TOKENS)) for start, end in spans]

    def _held_out_digest(self, shard: Shard) -> str:
        # A tokenizer that adds a space before a document may have swallowed the document's own.
        return _digest([self._spelt(shard.file, *span).replace(b" ", b"") for span in shard.validation_spans])

    def _spelt(self, file: TokenFile, start: int, end: int) -> bytes:
        ids = [_BEFORE_TEXT, *(id_ % ANSWER_BIT for id_ in file.read(start, end - start).tolist())]
        return b"".join(filter(None, self._spelling.after(ids, self._borders)))


def _located(data: ValidatedData) -> Dataset:
    """Return the dataset where its files are now, since those in a run's directory move with the run."""
    places = {}
    for file in (shard.file for shard in data.dataset.shards):
        candidates = (file.prefix, str(data.run.data_dir / Path(file.prefix).name))
        present = (place for place in candidates if Path(f"{place}.idx").exists())
        place = next((place for place in present if replace(file, prefix=place).is_unchanged()), None)
        if place is None:
            raise InputError(f"{file.prefix} is gone, or has changed since the run validated on it")
        places[file.prefix] = place
    return with_moved_files([data.dataset], places)[0]


def _letters(text: bytes) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", text.decode(errors="ignore"))))[:_LETTERS].lower()


def _digest(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()
