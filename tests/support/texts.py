"""Provides real text in several languages: the Debian Reference, by Osamu Aoki and its translators."""

import gzip
import json
import re
from pathlib import Path

from staffel.data.tokenfile import TokenFile

XLM_R = "FacebookAI/xlm-roberta-base"
_LANGUAGES = ("de", "en", "fr", "ja", "zh-cn")
_PATHS = (Path(f"/usr/share/debian-reference/debian-reference.{language}.txt.gz") for language in _LANGUAGES)
MANUALS = [path for path in _PATHS if path.exists()]


def sections(manual):
    return [
        part for part in re.split(r"\n(?=\d+\.\d+\.)", gzip.decompress(manual.read_bytes()).decode()) if part.strip()
    ]


def write_jsonl(path, texts):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts))
    return Path(path)


def documents(prefix):
    """Return a token file's documents as megatron-core's own reader finds them."""
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    data = IndexedDataset(str(prefix))
    assert data.document_indices.tolist() == list(range(len(data) + 1))
    return [data[index].tolist() for index in range(len(data))]


def read_texts(prefix):
    """Return the texts in a token file that was made with the `bytes` tokenizer."""
    file = TokenFile.open(str(prefix))
    ids = file.read(0, file.tokens).tolist()
    ends = [place for place, id_ in enumerate(ids) if id_ == 256]
    assert len(ends) == file.sequences
    return [bytes(ids[start + 1 : end]).decode() for start, end in zip([-1, *ends], ends, strict=False)]
