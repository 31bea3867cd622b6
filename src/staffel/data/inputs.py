"""Finds the files of raw text that a person means, and opens them whatever their compression and encoding."""

import bz2
import gzip
import io
import lzma
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, Literal

from staffel.data.paths import Walk
from staffel.data.provenance import SUFFIX
from staffel.data.tokenizer import library
from staffel.errors import InputError
from staffel.text import decoded_stream

Format = Literal["jsonl", "parquet", "text"]
_FORMATS: dict[str, Format] = {
    **dict.fromkeys(("jsonl", "json", "ndjson", "jsonlines"), "jsonl"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("txt", "text"), "text"),
}
_NAME = re.compile(r".*?\.(\w+)(\.(gz|gzip|zst|zstd|bz2|xz))?", re.DOTALL)
# What data sets are published with, besides their text.
_ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e)\b.*|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE)
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")


def find_inputs(patterns: Sequence[str]) -> tuple[list[Path], list[Path]]:
    """Each file once, in the order given and by name within a glob or directory. And what directories held besides."""
    files: dict[str, Path] = {}
    left_out: list[Path] = []
    for pattern in map(os.path.expanduser, patterns):
        if not pattern:
            raise InputError("A file's name is empty. Is a variable unset?")
        walk = Walk(pattern)
        matches = [pattern] if Path(pattern).exists() else walk.matches(pattern)
        found = []
        for match in matches:
            if not Path(match).is_dir():
                found.append(Path(match))
                continue
            for path in map(Path, walk.below(match)[1]):
                (found if _is_corpus(path) else left_out).append(path)
        if not found:
            why = "holds no .jsonl, .json, .parquet or .txt file" if matches else "matches no file"
            raise InputError(f"{pattern} {why}.")
        for path in found:
            if not path.is_file():
                raise InputError(f"{path} is a pipe or a broken link. Name a file, which can be read again.")
            files.setdefault(os.path.realpath(path), path)
    return list(files.values()), [path for path in left_out if os.path.realpath(path) not in files]


def format_of(path: Path) -> Format:
    with path.open("rb") as file:
        if file.read(4) == b"PAR1" and _by_name(path) != "text":
            return "parquet"
        file.seek(0)
        return _by_name(path) or ("jsonl" if re.match(r'\s*\{\s*"', as_text(file).read(200)) else "text")


def as_text(file: BinaryIO) -> io.TextIOWrapper:
    """Read a file as text. A byte that is not UTF-8 comes as a lone surrogate, so that its line can be named."""
    return decoded_stream(_decompressed(file), "surrogateescape")


def _decompressed(file: BinaryIO) -> Any:
    start = file.read(10)
    file.seek(0)
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if _ZSTD.match(start):
        zstd = library("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
        # Large corpora are often packed with `zstd --long`.
        return zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})
    if start.startswith(b"BZh") and start.endswith(b"1AY&SY"):
        return bz2.BZ2File(file)
    return lzma.LZMAFile(file) if start.startswith(b"\xfd7zXZ\0") else file


def _by_name(path: Path) -> Format | None:
    # Notepad and browsers add `.txt` to an ending that they do not know.
    name = path.name.lower().replace(".jsonl.txt", ".jsonl")
    return _FORMATS.get(match[1]) if (match := _NAME.fullmatch(name)) else None


def _is_corpus(path: Path) -> bool:
    return bool(_by_name(path)) and not _ABOUT_THE_DATA.fullmatch(path.name) and not path.name.endswith(SUFFIX)
