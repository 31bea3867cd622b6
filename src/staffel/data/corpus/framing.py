"""Finds out from token files which token starts their documents, and which tokens end their answers."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from staffel.data.corpus.datasets import TokenSet
from staffel.data.provenance import Identity, Provenance
from staffel.data.tokenfile import ANSWER, TokenFile
from staffel.data.tokenizer.vocabulary import Vocabulary
from staffel.spec.schema.trainer import Learnt

_FILES_A_SET, _DOCUMENTS_A_FILE = 8, 16
_PIECES_A_FILE, _PIECE_TOKENS = 16, 1 << 17
# A template may let up to two tokens of white space follow the token that ends an answer.
_TAIL_TOKENS = 3


class Framing:
    """Reads token files. `vocabulary` is called only where their records leave a question open, and may raise.

    `known_start` is the start token of the weights that the run starts from.
    """

    def __init__(self, vocabulary: Callable[[], Vocabulary], known_start: int | None) -> None:
        self._vocabulary, self._known_start = vocabulary, known_start

    def starts(self, token_set: TokenSet) -> dict[int | None, str]:
        """Return the start tokens of a set's documents, each with a file that has it. None stands for no token."""
        records = {shard.file: _record(shard.file) for shard in token_set.shards}
        # A text may have spelt its own start token, and a chat template places it.
        told = {
            file: record.bos
            for file, record in records.items()
            if record and not file.has_examples and (record.bos is not None or not record.reads_special_tokens)
        }
        found = {file: self._start_in(file) for file in _some([file for file in records if file not in told])}
        return {start: file.prefix for file, start in (told | found).items()}

    def learnt(self, sets: Sequence[TokenSet]) -> Learnt:
        """Return what training on these sets teaches. Sets that are only validated on teach nothing."""
        trained = [each for each in sets if each.weight is not None]
        starts = [start for each in trained for start in self.starts(each) if start is not None]
        examples = [file for each in trained if each.has_examples for file in _some([it.file for it in each.shards])]
        stop_ids = {id_ for file in examples for id_ in _answer_ends(file, self._vocabulary())}
        records = [_record(each.shards[0].file) for each in trained if each.shards and not each.has_examples]
        reads = any(record and record.reads_special_tokens for record in records)
        return Learnt(starts[0] if starts else None, sorted(stop_ids), reads)

    def _start_in(self, file: TokenFile) -> int | None:
        firsts = Counter(_first_ids(file))
        first, count = max(firsts.items(), key=lambda pair: pair[1], default=(None, 0))
        if 2 * count <= firsts.total():
            return None
        if first == self._known_start:
            return first
        vocabulary = self._vocabulary()
        # ChatML's <|im_start|> is the first token of each example, and starts a turn and not the text.
        is_start = first == vocabulary.added_bos or (not file.has_examples and first in vocabulary.special_ids)
        return first if is_start else None


def _record(file: TokenFile) -> Identity | None:
    provenance = Provenance.read(file.prefix, file.fingerprint)
    return provenance.tokenizer if provenance else None


def _some(files: Sequence[TokenFile]) -> Sequence[TokenFile]:
    return files[:: -(-len(files) // _FILES_A_SET) or 1]


def _first_ids(file: TokenFile) -> list[int]:
    """Return the ids that start some documents from all over the file."""
    count = file.document_count()
    starts = set(file.document_starts({count * place // _DOCUMENTS_A_FILE for place in range(_DOCUMENTS_A_FILE)}))
    return [int(file.read(start, 1)[0]) % ANSWER for start in starts if start < file.tokens]


def _answer_ends(file: TokenFile, vocabulary: Vocabulary) -> list[int]:
    """Return the added tokens that end answers. One that more often stands inside an answer would cut those short."""
    ending: Counter[int] = Counter()
    learnt: Counter[int] = Counter()
    for tails, counts in _answers(file):
        learnt.update(counts)
        for tail in tails:
            ending.update([id_ for id_ in tail if not vocabulary.is_white_space(id_)][-1:])
    return [
        id_
        for id_, count in ending.items()
        if 2 * count > learnt[id_]
        and (id_ in vocabulary.special_ids or (id_ in vocabulary.added_ids and 2 * count > ending.total()))
    ]


def _answers(file: TokenFile) -> Iterator[tuple[list[list[int]], dict[int, int]]]:
    """For pieces from all over a file of examples, yield each answer's last ids, and how often each id is learnt."""
    import numpy as np

    for start in range(0, file.tokens, max(_PIECE_TOKENS, -(-file.tokens // _PIECES_A_FILE))):
        ids = file.read(start, min(_PIECE_TOKENS + 1, file.tokens - start))
        is_learnt = ids >= ANSWER
        # A piece's last token only says whether the answer goes on. At the file's end, none does.
        is_learnt = is_learnt if len(ids) > _PIECE_TOKENS else np.append(is_learnt, False)
        ends = np.flatnonzero(is_learnt[:-1] & ~is_learnt[1:]).tolist()
        tails = (ids[max(0, end + 1 - _TAIL_TOKENS) : end + 1].tolist() for end in ends)
        values, counts = np.unique(ids[:_PIECE_TOKENS][is_learnt[:-1]] - ANSWER, return_counts=True)
        yield (
            [[id_ - ANSWER for id_ in tail if id_ >= ANSWER] for tail in tails],
            dict(zip(values.tolist(), counts.tolist(), strict=True)),
        )
