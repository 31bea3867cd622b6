"""Writes one rank's slice of a `torch_dist` checkpoint while the training goes on.

Everything that is the same in each save is made once: the list of tensors, their copy on the host, and the index.
megatron's own asynchronous writer is not used: its processes outlive a killed rank and cannot retry, and in 0.21
it belongs to another package.
"""

import functools
import os
import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from staffel.errors import StorageError
from staffel.run.checkpoints.manifest import OPTIMIZER, Files
from staffel.system.checksum import crc32
from staffel.train.checkpoint.checkpoint_index import IndexEntry, index_files
from staffel.train.checkpoint.slices import Box
from staffel.train.checkpoint.state import Slice
from staffel.train.world import Rank

T = TypeVar("T")
RETRY_PAUSES_SECONDS = (1.0, 4.0)
# A rank writes the optimizer's tensors to a file of their own, which thinning deletes.
_FILE_PREFIXES = ("", OPTIMIZER)
_ALIGNMENT_BYTES = 64


@dataclass(frozen=True)
class _Item:
    key: str
    box: Box
    live: Tensor
    on_host: Tensor


class CheckpointWriter:
    """Writes one save at a time. All ranks call `start` and `finish`, and rank 0 calls what `finish` returns."""

    def __init__(self, slices: Iterable[Slice], rank: Rank) -> None:
        self._rank = rank
        tensors = [
            (key, own.box, live) for own in slices if not own.box.is_duplicate for key, live in own.by_key().items()
        ]
        self._items: dict[str, list[_Item]] = defaultdict(list)
        for (key, box, live), on_host in zip(tensors, _host_tensors([live for *_, live in tensors]), strict=True):
            prefix = OPTIMIZER if key.startswith(OPTIMIZER) else ""
            self._items[file_name(prefix, rank.number)].append(_Item(key, box, live, on_host))
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._written: Future[tuple[list[IndexEntry], Files]]
        self._index: Callable[[], dict[str, bytes]]
        self._indexed_sizes: Tensor | None = None

    def start(self, directory: Path) -> None:
        """Copy the tensors to the host, and leave the writing to a thread."""
        for items in self._items.values():
            for item in items:
                item.on_host.copy_(item.live, non_blocking=True)
        torch.cuda.synchronize()
        self._written = self._thread.submit(self._write_files, directory)

    def is_writing(self) -> bool:
        return not self._written.done()

    def finish(self) -> Callable[[Path], Files]:
        """Wait for this rank's files, and learn the size and checksum of every rank's. Collective.

        Return a function that rank 0 calls, in any thread, to write the index and to list all the files.
        """
        entries, files = self._written.result()
        table = self._gather_file_table(files)
        # The tensors' places in a file follow from their shapes, so files of the same sizes have the same index.
        if self._indexed_sizes is None or not torch.equal(table[..., 0], self._indexed_sizes):
            # A gather to rank 0 alone would make NCCL connect it to every rank, with GPU memory for each.
            shares = self._rank.gather(pickle.dumps(entries))
            self._index = functools.cache(partial(_build_index, shares if self._rank.is_leader else []))
            self._indexed_sizes = table[..., 0]
        return partial(_add_index, self._index, table)

    def _write_files(self, directory: Path) -> tuple[list[IndexEntry], Files]:
        entries, files = [], {}
        for name, items in self._items.items():
            written, files[name] = _write(directory / name, partial(_save_items, name, items))
            entries += written
        return entries, files

    def _gather_file_table(self, files: Files) -> Tensor:
        """Return the size and the checksum of each rank's two files. A rank with no slice has zeros."""
        table = torch.zeros((self._rank.world_size, len(_FILE_PREFIXES), 2), dtype=torch.int64)
        for row, prefix in zip(table[self._rank.number], _FILE_PREFIXES, strict=True):
            if facts := files.get(file_name(prefix, self._rank.number)):
                row[0], row[1] = facts["bytes"], facts["crc32"]
        table = table.to(self._rank.device)
        dist.all_reduce(table)
        return table.cpu()


def file_name(prefix: str, rank: int) -> str:
    return f"{prefix}__{rank}_0.distcp"


def _host_tensors(tensors: list[Tensor]) -> list[Tensor]:
    """Allocate a host buffer for each tensor, in one block of just that size.

    torch's allocator of pinned memory would round each up to a power of two.
    """
    starts = np.cumsum([0, *(tensor.nbytes + -tensor.nbytes % _ALIGNMENT_BYTES for tensor in tensors)])
    memory = np.empty(starts[-1], np.uint8)
    if tensors and tensors[0].is_cuda:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, memory.nbytes, 0))
    # Each buffer gets a storage of its own, since torch.save writes all of a view's storage.
    return [
        torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=int(start)).view(tensor.shape)
        for tensor, start in zip(tensors, starts, strict=False)
    ]


class _SummingFile:
    """Counts and checksums the bytes on their way into a file, which spares reading them back."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.size_bytes, self.checksum = file, 0, 0

    def write(self, data: Any) -> int:
        self.size_bytes += (count := self._file.write(data))
        self.checksum = crc32(data, self.checksum)
        return count

    def flush(self) -> None:
        """Do nothing. torch.save calls this after each tensor, and the file is flushed once, at its end."""


def _save_items(name: str, items: list[_Item], file: Any) -> list[IndexEntry]:
    entries = []
    for item in items:
        start, box = file.size_bytes, item.box
        torch.save(item.on_host, file)
        shapes = (box.whole_shape, box.corner, box.shape)
        entries.append(IndexEntry(item.key, item.live.dtype, *shapes, name, start, file.size_bytes - start))
    return entries


def _build_index(shares: list[bytes]) -> dict[str, bytes]:
    return index_files(entry for share in shares for entry in pickle.loads(share))


def _add_index(index: Callable[[], dict[str, bytes]], table: Tensor, directory: Path) -> Files:
    files = {
        file_name(prefix, number): {"bytes": size_bytes, "crc32": checksum}
        for number, rows in enumerate(table.tolist())
        for prefix, (size_bytes, checksum) in zip(_FILE_PREFIXES, rows, strict=True)
        if size_bytes
    }
    for name, content in index().items():
        _, files[name] = _write(directory / name, partial(_SummingFile.write, data=content))
    return files


def _write(path: Path, fill: Callable[[_SummingFile], T]) -> tuple[T, dict[str, int]]:
    """Write a file durably, and return what `fill` returns, with the file's size and checksum."""

    def attempt() -> tuple[T, dict[str, int]]:
        # Make the directories up to checkpoints/, and no further: a run directory that was deleted must stay so.
        for directory in reversed(path.parents[:3]):
            directory.mkdir(exist_ok=True)
        with path.open("wb") as file:
            result = fill(summing := _SummingFile(file))
            file.flush()
            os.fsync(file.fileno())
        return result, {"bytes": summing.size_bytes, "crc32": summing.checksum}

    return retrying(attempt, path)


def retrying(write: Callable[[], T], path: Path) -> T:
    """Call `write` until it succeeds, with pauses, and raise a StorageError about `path` after the last try."""
    # torch.save wraps an OSError in a RuntimeError.
    for pause in RETRY_PAUSES_SECONDS:
        with suppress(OSError, RuntimeError):
            return write()
        time.sleep(pause)
    try:
        return write()
    except (OSError, RuntimeError) as error:
        cause: BaseException = error
        while not isinstance(cause, OSError) and cause.__context__:
            cause = cause.__context__
        raise StorageError(
            f"{path} could not be written: {cause.strerror if isinstance(cause, OSError) else cause}. "
            "Earlier checkpoints are untouched. Check the quota and the file system, and submit again."
        ) from error
