"""Turns texts into documents of ids, and counts the special and unknown tokens that they hold."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from staffel.data.tokenizer.encoding import Tokenizer

# A lone emoji may be unknown as a whole. So short a text is broken only where its neighbours are as unknown.
_FEW_CHARACTERS = 20


@dataclass
class Documents:
    ids: list[Sequence[int]] = field(default_factory=list)  # With their start and end tokens.
    broken: dict[int, str] = field(default_factory=dict)  # The reason, by the text's index.
    special_tokens: int = 0  # How often the texts spell one.
    unknown_tokens: int = 0


class DocumentEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._identity, self._codec = tokenizer.identity, tokenizer.codec()
        spellings = sorted(tokenizer.special_spellings, key=len, reverse=True)
        self._spelling = re.compile("|".join(map(re.escape, spellings))) if spellings else None

    def __call__(self, texts: list[str]) -> Documents:
        """Encode a block of texts. One that gives no ids is left out."""
        encoded, unknown_id = self._codec.encode(texts), self._codec.unknown_id
        unknown_counts = [0 if unknown_id is None else ids.count(unknown_id) for ids in encoded]
        lost = {
            index: _visible(self._codec.unknown_text(texts[index])) for index, it in enumerate(unknown_counts) if it
        }
        for index, count in enumerate(map(self._codec.dropped_characters, texts)):
            if count:
                lost[index] = unknown_counts[index] = count
        documents = Documents(broken=self._mostly_unknown(texts, lost))
        for index, ids in enumerate(encoded):
            if ids and index not in documents.broken:
                documents.ids.append(self._framed(ids))
                documents.unknown_tokens += unknown_counts[index]
                documents.special_tokens += len(self._spelling.findall(texts[index])) if self._spelling else 0
        return documents

    def _framed(self, ids: Sequence[int]) -> list[int]:
        """A text that spells its own start token gets no second one."""
        bos, eod = self._identity.bos, self._identity.eod
        return [*ids, eod] if bos in (None, ids[0]) else [bos, *ids, eod]

    def _mostly_unknown(self, texts: list[str], lost: dict[int, int]) -> dict[int, str]:
        """`lost` counts characters, since a whole Chinese sentence may become one unknown token."""
        mostly = [index for index in lost if 2 * lost[index] > _visible(texts[index])]
        is_the_rule = mostly and 2 * sum(lost.values()) > sum(map(_visible, texts))
        return {
            index: f"{self._identity.name} turns {lost[index]:,} of its {_visible(texts[index]):,} characters into "
            "the unknown token or nothing, so such text needs another tokenizer"
            for index in mostly
            if is_the_rule or lost[index] >= _FEW_CHARACTERS
        }


def _visible(text: str) -> int:
    """Count the characters that are not white space."""
    return sum(map(len, text.split()))
