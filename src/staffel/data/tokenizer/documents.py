"""Turns texts into documents of ids, and counts the special and unknown tokens that they hold."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from staffel.data.tokenizer.encoding import Tokenizer
from staffel.data.tokenizer.special_tokens import pattern_for_tokens

# A lone emoji may be unknown as a whole. So short a text is broken only where its neighbours are as unknown.
_FEW_CHARACTERS = 20


@dataclass
class EncodedDocuments:
    ids: list[Sequence[int]] = field(default_factory=list)  # Each document's ids, with its start and end tokens.
    broken: dict[int, str] = field(default_factory=dict)  # Why a text is left out, by its index.
    special_tokens: int = 0  # How often the texts spell a special token.
    unknown_tokens: int = 0


class DocumentEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._identity, self._codec = tokenizer.identity, tokenizer.codec()
        self._spelling = pattern_for_tokens(tokenizer.special_spellings) if tokenizer.special_spellings else None

    def __call__(self, texts: list[str]) -> EncodedDocuments:
        """Encode a block of texts. One that gives no ids is left out."""
        encoded, unknown_id = self._codec.encode(texts), self._codec.unknown_id
        unknown_counts = [0 if unknown_id is None else ids.count(unknown_id) for ids in encoded]
        lost = {}  # Characters count here, since a whole Chinese sentence may become one unknown token.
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
