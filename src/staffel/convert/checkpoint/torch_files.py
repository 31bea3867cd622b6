"""Finds the tensors in what `torch.save` wrote: an uncompressed zip of one pickle, and the tensors' bytes."""

import struct
import zipfile
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from staffel.convert.checkpoint.arrays import DTYPES, StoredTensor, is_shape
from staffel.convert.checkpoint.pickles import FileSlice, Placeholder, open_archive, unpickle_archive

_STORAGES = {"torch.FloatStorage": "float32", "torch.HalfStorage": "float16", "torch.BFloat16Storage": "bfloat16"}
_ZIP_HEADER = struct.Struct("<26xHH")


@dataclass(frozen=True)
class TorchArchive:
    """What one `torch.save` wrote: a whole file, or one of the many parts of a distributed checkpoint's file."""

    path: Path
    offset_bytes: int
    size_bytes: int

    def tensor(self) -> StoredTensor:
        with self._opened() as (window, archive):
            return self._locate(unpickle_archive(archive), window, archive)

    def tensors(self) -> dict[str, StoredTensor]:
        """Return the tensors of a saved `state_dict`, by name."""
        with self._opened() as (window, archive):
            tensors = unpickle_archive(archive)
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

    def _opened(self) -> AbstractContextManager[tuple[FileSlice, zipfile.ZipFile]]:
        return open_archive(self.path, self.offset_bytes, self.size_bytes)

    def _locate(self, tensor: Placeholder, window: FileSlice, archive: zipfile.ZipFile) -> StoredTensor:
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
