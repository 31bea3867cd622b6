"""Writes one rank's share of a megatron-core checkpoint while the training goes on.

megatron plans the files and writes their contents. We run its writer in a thread and not in its forked processes:
those outlive a killed rank, hang for ever if one of them dies, and cannot try again.
"""

import queue
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.dist_checkpointing.strategies.fully_parallel import FullyParallelSaveStrategyWrapper
from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy

from staffel.errors import StorageError
from staffel.run.manifest import OPTIMIZER, Form, describe
from staffel.train.state import SHARDING_TYPES, replica_group

T = TypeVar("T")
RETRY_PAUSES_SECONDS = (1.0, 4.0)


class Writer:
    """Creating one is collective, and returns once the tensors are copied to the host."""

    def __init__(self, shards: dict[str, ShardedTensor], directory: Path, form: Form, *, on_gpu: bool) -> None:
        self._results: queue.Queue[Any] = queue.Queue()
        # Left unset, megatron would spawn a manager process for this queue.
        filesystem_async._results_queue = self._results
        live = set() if on_gpu else {shard.data.untyped_storage().data_ptr() for shard in shards.values()}
        # A rank writes one file, or two where the optimizer's may be deleted one day.
        files = {"thread_count": 2, "separation_hint": OPTIMIZER} if form == "portable" else {"thread_count": 1}
        self._request = dist_checkpointing.save(
            dict(shards),
            str(directory),
            FullyParallelSaveStrategyWrapper(TorchDistSaveShardedStrategy("torch_dist", 1, **files), replica_group()),
            async_sharded_save=True,
            content_metadata={"distrib_optim_sharding_type": SHARDING_TYPES[form]},
        )
        buckets = self._request.preload_fn() if self._request.preload_fn else []
        thread = ThreadPoolExecutor(1, "checkpoint")
        self._files = thread.submit(self._write_all, buckets if on_gpu else [_copied(each, live) for each in buckets])
        thread.shutdown(wait=False)

    def busy(self) -> bool:
        return not self._files.done()

    def finish(self) -> dict[str, dict[str, int]]:
        """Collective. Waits for the thread, writes megatron's metadata, and returns this rank's files."""
        files = self._files.result()
        for finalize in self._request.finalize_fns:
            finalize()
        return files

    def _write_all(self, buckets: list[Any]) -> dict[str, dict[str, int]]:
        results, files = {}, {}
        for index, bucket in enumerate(buckets):
            path = Path(bucket[0])
            results[index], files[path.name] = retrying(partial(self._write, bucket), path)
        self._results.put(results)
        return files

    def _write(self, bucket: Any) -> tuple[Any, dict[str, int]]:
        outcome: queue.Queue[Any] = queue.Queue()
        tickets: queue.Queue[int] = queue.Queue()
        tickets.put(0)
        transforms = self._request.async_fn.args[0]
        filesystem_async.FileSystemWriterAsync.write_preloaded_data(transforms, 0, bucket, outcome, tickets, True)
        _, result = outcome.get()
        if isinstance(result, Exception):
            raise result
        return result, describe(Path(bucket[0]))


def retrying(write: Callable[[], T], path: Path) -> T:
    # torch.save wraps an OSError in a RuntimeError.
    for pause in RETRY_PAUSES_SECONDS:
        with suppress(OSError, RuntimeError):
            return write()
        time.sleep(pause)
    try:
        return write()
    except (OSError, RuntimeError) as error:
        raise storage_error(error, path) from error


def storage_error(error: BaseException, path: Path) -> StorageError:
    while not isinstance(error, OSError) and error.__context__:
        error = error.__context__
    reason = error.strerror if isinstance(error, OSError) else error
    return StorageError(
        f"{path} could not be written: {reason}. Earlier checkpoints are untouched. "
        "Check the quota and the file system, and submit again."
    )


def _copied(bucket: Any, live: set[int]) -> Any:
    """On the CPU, megatron copies only views, and the next step would change the rest while it is being written."""
    path, name, (objects, tensors) = bucket
    safe = [(item, it.clone() if it.untyped_storage().data_ptr() in live else it) for item, it in tensors]
    return path, name, (objects, safe)
