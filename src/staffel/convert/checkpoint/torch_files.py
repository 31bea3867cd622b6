"""Finds the tensors in what `torch.save` wrote: an uncompressed zip of one pickle, and the tensors' bytes."""

import io
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from staffel.convert.checkpoint.arrays import DTYPES, StoredTensor, is_shape
from staffel.convert.checkpoint.pickles import MALFORMED, Placeholder, opened, unpickle
from staffel.errors import StorageError

_STORAGES = {"torch.FloatStorage": "float32", "torch.HalfStorage": "float16", "torch.BFloat16Storage": "bfloat16"}
_ZIP_HEADER = struct.Struct("<26xHH")
# The pickle and the zip's table of contents hold no tensor's data.
_MOST_ARCHIVE_READ_BYTES = 64 << 20


class _FileSlice(io.RawIOBase):
    """Makes a part of a file look like a whole one, and refuses to read a huge piece of it at once."""

    def __init__(self, file: IO[bytes], offset_bytes: int, size_bytes: int) -> None:
        self._file, self._start, self._end = file, offset_bytes, offset_bytes + size_bytes
        file.seek(self._start)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: self._start, io.SEEK_CUR: self._file.tell(), io.SEEK_END: self._end}[whence]
        return self._file.seek(max(self._start, origin + offset)) - self._start

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._end - self._file.tell())
        size = left if size < 0 else min(size, left)
        if size > _MOST_ARCHIVE_READ_BYTES:
            raise ValueError(f"its pickle or its table of contents has over {_MOST_ARCHIVE_READ_BYTES >> 20} MiB")
        return self._file.read(size)


@dataclass(frozen=True)
class TorchArchive:
    """Reads what one `torch.save` wrote: a whole file, or one of the many parts of a distributed checkpoint's file."""

    path: Path
    offset_bytes: int
    size_bytes: int

    @classmethod
    def whole_file(cls, path: Path) -> "TorchArchive":
        return cls(path, 0, path.stat().st_size)

    def load(self) -> Any:
        with self._opened() as (_, archive):
            return _saved_object(archive)

    def tensor(self) -> StoredTensor:
        with self._opened() as (window, archive):
            return self._locate(_saved_object(archive), window, archive)

    def tensors(self) -> dict[str, StoredTensor]:
        """Return the tensors of a saved `state_dict`, by name."""
        with self._opened() as (window, archive):
            tensors = _saved_object(archive)
            if not all(isinstance(name, str) for name in tensors):
                raise ValueError("a tensor's name is not text")
            return {name: self._locate(tensor, window, archive) for name, tensor in tensors.items()}

    def verify(self) -> None:
        """Raise StorageError unless the content matches the zip's own checksums."""
        with self._opened() as (_, archive):
            if sum(member.compress_size for member in archive.infolist()) > self.size_bytes:
                raise ValueError("its members overlap")
            if archive.testzip():
                raise ValueError("a checksum is wrong")

    @contextmanager
    def _opened(self) -> Iterator[tuple[_FileSlice, zipfile.ZipFile]]:
        """Open the zip, and raise StorageError if anything in it is malformed."""
        try:
            with opened(self.path) as file:
                window = _FileSlice(file, self.offset_bytes, self.size_bytes)
                archive = zipfile.ZipFile(window)
                if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                    raise ValueError("it is compressed")
                yield window, archive
        except MALFORMED as error:
            raise StorageError(f"{self.path} is damaged, or was not written by torch.save: {error}.") from None

    def _locate(self, tensor: Placeholder, window: _FileSlice, archive: zipfile.ZipFile) -> StoredTensor:
        if tensor.name == "torch._utils._rebuild_parameter":
            tensor = tensor.arguments[0]
        (_, kind, key, _, _), first, shape, strides = tensor.arguments[:4]
        if not isinstance(key, str | int):
            raise ValueError("a storage has an impossible name")
        member = archive.getinfo(f"{archive.infolist()[0].filename.partition('/')[0]}/data/{key}")
        window.seek(member.header_offset)
        start = member.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(window.read(_ZIP_HEADER.size)))
        dtype = _STORAGES.get(kind.name, kind.name)
        if not all(map(is_shape, ([first], shape, strides))):
            raise ValueError("a tensor has an impossible shape")
        width = DTYPES[dtype].itemsize if dtype in DTYPES else 1
        stored = StoredTensor(self.path, self.offset_bytes + start + first * width, dtype, tuple(shape), tuple(strides))
        if all(shape) and (first + stored.span) * width > min(member.file_size, self.size_bytes - start):
            raise ValueError("a tensor is larger than its storage")
        return stored


def _saved_object(archive: zipfile.ZipFile) -> Any:
    (member,) = (info for info in archive.infolist() if info.filename.endswith("/data.pkl"))
    return unpickle(io.BytesIO(archive.read(member)))
