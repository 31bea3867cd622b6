"""Queues the job array that tokenises a corpus in shards, and waits for it."""

import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from staffel.cluster.scheduler.side_jobs import check_cpu_jobs, live_job, queue_side_jobs
from staffel.data.partial_output import last_mark
from staffel.data.provenance import SUFFIX, Provenance
from staffel.data.tokenize.pipeline import Order, Watcher, look_into
from staffel.data.tokenize.shards import Plan
from staffel.data.tokenizer.encoding import Tokenizer
from staffel.errors import InputError, NoAnswerError, StaffelError
from staffel.run.directory import write_json
from staffel.spec.schema.trainer import Spec
from staffel.storage.token_header import SUFFIXES

_LONGEST_PAUSE_SECONDS = 30
_FAILURES_SHOWN = 5


class Array:
    def __init__(self, orders: Sequence[Order], tokenizer: Tokenizer, watcher: Watcher) -> None:
        self._orders, self._tokenizer, self._watcher = orders, tokenizer, watcher
        self._directory = Path(orders[0].prefix).parent
        self._plan = Plan(self._directory / ".jobs")
        self._note = self._plan.path / "job.json"

    def live_job(self) -> str | None:
        """The one that an earlier call queued."""
        return live_job(self._note)

    def queue(self, spec: Spec, most_jobs: int, *, overwrite: bool, skip_broken: bool) -> str | None:
        """For the shards that are missing. None if there are none."""
        check_cpu_jobs(spec, {self._directory, *(Path(path).parent for it in self._orders for path in it.inputs)})
        missing = [n for n, order in enumerate(self._orders) if not order.result(self._tokenizer, overwrite=overwrite)]
        if missing:
            look_into(self._orders[missing[0]], self._watcher)
        self._clear(missing, overwrite=overwrite)
        if not missing:
            return None
        self._plan.write(self._orders, self._tokenizer, skip_broken=skip_broken)
        program = [sys.executable, "-u", "-m", "staffel.data.tokenize.shards", str(self._plan.path)]
        commands = [[*program, *map(str, missing[task::most_jobs])] for task in range(min(most_jobs, len(missing)))]
        job_id = queue_side_jobs(spec, f"tokenize-{self._directory.name}", self._plan.path, commands)
        write_json(self._note, job_id)
        self._watcher.note(f"Queued job {job_id} for {len(missing)} of {len(self._orders)} shards.")
        return job_id

    def wait(self) -> None:
        sizes = {order.prefix: sum(Path(path).stat().st_size for path in order.inputs) for order in self._orders}
        left, pause_seconds = list(self._orders), 0.5
        while True:
            with suppress(NoAnswerError):
                if not self.live_job():
                    return
            left = [order for order in left if not order.result(self._tokenizer, overwrite=True)]
            to_do = sum(sizes[order.prefix] - last_mark(order.prefix).done_bytes for order in left)
            self._watcher.progress(sum(sizes.values()) - to_do, sum(sizes.values()))
            time.sleep(pause_seconds := min(pause_seconds * 1.1, _LONGEST_PAUSE_SECONDS))

    def results(self) -> list[Provenance]:
        found = [result for order in self._orders if (result := order.result(self._tokenizer, overwrite=True))]
        if len(found) == len(self._orders):
            return found
        failures = self._plan.failures()
        summary = (
            f"{len(self._orders) - len(found)} of {len(self._orders)} shards are missing. "
            f"Run this again to make only those. The jobs' logs are in {self._plan.path}."
        )
        kind = (
            InputError if failures and all(status == InputError.exit_status for _, status in failures) else StaffelError
        )
        raise kind("\n".join([*(message for message, _ in failures[:_FAILURES_SHOWN]), summary]))

    def _clear(self, missing: Sequence[int], *, overwrite: bool) -> None:
        """Shards from other inputs would be trained on with ours, if a job failed to replace them."""
        found = {str(path.with_suffix("")) for path in self._directory.glob("[0-9]" * 5 + ".idx")}
        others = sorted(found - {order.prefix for order in self._orders})
        if others and not overwrite:
            raise InputError(f"{others[0]}.bin is left from other inputs. Choose another --output, or add --overwrite.")
        for prefix in (*others, *(self._orders[number].prefix for number in missing)):
            for suffix in (*SUFFIXES, SUFFIX):
                Path(prefix + suffix).unlink(missing_ok=True)
