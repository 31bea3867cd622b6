"""What a token file's first and last bytes say about it. The supervisor asks too, so this needs no numpy."""

import hashlib
import os
import stat
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

from staffel.errors import PASSING_ERRNOS, StorageError

SUFFIXES = (".bin", ".idx")
_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, document boundaries
# The type of instruction files. Megatron has no such code, so it cannot take them for plain text.
EXAMPLES = "uint32"
_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16", 128: EXAMPLES}
_PROBES, _PROBE_BYTES = 8, 4096


class Header(NamedTuple):
    dtype: str
    sequences: int
    tokens: int
    fingerprint: str


def read_header(prefix: str) -> Header:
    try:
        for path in (Path(prefix + suffix) for suffix in SUFFIXES):
            # Opening a pipe would wait for its writer.
            if not stat.S_ISREG(path.stat().st_mode):
                raise StorageError(f"{path} is not a plain file.")
        with Path(f"{prefix}.idx").open("rb") as index, Path(f"{prefix}.bin").open("rb") as data:
            dtype, sequences, size = _read_index(index)
            if (actual := os.fstat(data.fileno()).st_size) != size:
                raise StorageError(f"{prefix}.bin has {actual} bytes, and its index needs {size}. Copy both again.")
            return Header(dtype, sequences, size // width(dtype), _fingerprint(data, size, f"{dtype} {sequences}"))
    except OSError as error:
        raise StorageError(f"{error.filename or prefix} cannot be read: {error.strerror}.") from error


def has_fingerprint(prefix: str, fingerprint: str) -> bool:
    """Raises OSError if the file system fails, since that says nothing about the file."""
    try:
        return read_header(prefix).fingerprint == fingerprint
    except StorageError as error:
        if isinstance(cause := error.__cause__, OSError) and cause.errno in PASSING_ERRNOS:
            raise OSError(cause.errno, cause.strerror, prefix) from None
        return False


def pack_header(dtype: str, sequences: int) -> bytes:
    """For one sequence a document."""
    code = next(code for code, name in _TYPES.items() if name == dtype)
    return _HEADER.pack(_MAGIC, 1, code, sequences, sequences + 1)


def width(dtype: str) -> int:
    return int(dtype.lstrip("uint")) // 8


def extent(index: BinaryIO, dtype: str, sequences: int, sequence: int) -> tuple[int, int]:
    """The bytes of the `.bin` at which a sequence starts and ends."""
    start = _number(index, 8, place_of_starts(sequences) + 8 * sequence)
    return start, start + _number(index, 4, _HEADER.size + 4 * sequence) * width(dtype)


def damage(index: str) -> StorageError:
    return StorageError(f"{index} is damaged: its documents do not lie end to end. Copy it again.")


def place_of_lengths(sequences: int) -> tuple[int, int]:
    """Return the start and the size of the index's lengths, which are one 32-bit number a sequence."""
    return _HEADER.size, 4 * sequences


def place_of_starts(sequences: int) -> int:
    """Return where the index lists each sequence's first byte, in 64 bits."""
    return _HEADER.size + 4 * sequences


def place_of_boundaries(sequences: int) -> int:
    """Return where the index lists each document's first sequence, in 64 bits."""
    return _HEADER.size + 12 * sequences


def document_count(index: BinaryIO, sequences: int) -> int:
    """Megatron's `--split-sentences` makes several sequences of a document. Other files have one for each."""
    boundaries: int = _HEADER.unpack(os.pread(index.fileno(), _HEADER.size, 0))[-1]
    return boundaries - 1 if boundaries > 1 else sequences


def first_sequence(index: BinaryIO, sequences: int, documents: int, document: int) -> int:
    """Return the sequence at which a document starts, or after the last document, the number of sequences."""
    if document in (0, documents) or documents == sequences:
        return sequences if document == documents else document
    return min(sequences, max(0, _number(index, 8, place_of_boundaries(sequences) + 8 * document)))


def _number(index: BinaryIO, size: int, place: int) -> int:
    return int.from_bytes(os.pread(index.fileno(), size, place), "little", signed=True)


def _read_index(index: BinaryIO) -> tuple[str, int, int]:
    """The ids' type, the number of sequences, and the size that the `.bin` must have."""
    header = index.read(_HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise StorageError(f"{index.name} is not a Megatron index: it does not start with MMIDIDX.")
    _, version, code, sequences, boundaries = _HEADER.unpack(header)
    if version != 1 or code not in _TYPES:
        raise StorageError(f"{index.name} has version {version} and type code {code}. Staffel reads whole-number ids.")
    if os.fstat(index.fileno()).st_size < place_of_boundaries(sequences) + 8 * boundaries:
        raise StorageError(f"{index.name} is cut short: it lacks room for its {sequences:,} sequences. Copy it again.")
    if not sequences:
        return _TYPES[code], 0, 0
    start, end = extent(index, _TYPES[code], sequences, sequences - 1)
    if not 0 <= start <= end or start % width(_TYPES[code]):
        raise damage(index.name)
    return _TYPES[code], sequences, end


def _fingerprint(data: BinaryIO, size: int, description: str) -> str:
    digest = hashlib.sha256(f"{description} {size}".encode())
    for probe in range(_PROBES):
        digest.update(os.pread(data.fileno(), _PROBE_BYTES, max(0, size - _PROBE_BYTES) * probe // (_PROBES - 1)))
    return digest.hexdigest()[:20]
