"""Starts a side job for each checkpoint that is due for export. The job that trains never waits for one."""

import json
import os
import sys
from collections.abc import Iterable

from staffel.cluster.rank_command import RankCommand, single_process_variables
from staffel.cluster.scheduler.interface import scheduler_for
from staffel.cluster.scheduler.side_jobs import SideJob, StartedSideJob
from staffel.errors import NoAnswerError, StaffelError, explained
from staffel.run.directory import Submission
from staffel.run.events import ExportStarted
from staffel.supervise.tasks.checkpoint_task import CheckpointTask
from staffel.supervise.tasks.exports import PendingExport, pending_exports

_LAST_POLL_SECONDS = 30
_TRIES = 3
_CONVERTER = "staffel.convert"
# What `entry.py` and `rank.sh` need to start a process as they would a rank.
_JOB_VARIABLES = ("STAFFEL_CONTAINER_GETS", "STAFFEL_PACKAGES", "STAFFEL_IMAGE", "STAFFEL_NODE_COPIES")


class Exporter(CheckpointTask[PendingExport]):
    def __init__(self, submission: Submission, rank_command: RankCommand) -> None:
        super().__init__(submission)
        self._rank_command, self._scheduler = rank_command, scheduler_for(self._spec)
        self._is_wanted = self._spec.checkpoint.export and not (submission.is_check or submission.is_bench)
        self._started: dict[PendingExport, StartedSideJob] = {}
        self._has_warned = False

    def due(self) -> Iterable[PendingExport]:
        if not self._is_wanted:
            return []
        self._submission.run.check_claim()
        if self._submission.run.last_submission() != self._submission:
            return []
        return filter(self._needs_start, pending_exports(self._submission))

    def run(self, work: PendingExport) -> None:
        run = self._submission.run
        work.set_held(is_held=True)
        self._scheduler.check_job_can_submit()
        name, stem = f"{self._spec.name}-export", run.side_jobs / f"export-{work.step}"
        job = SideJob(name, self._command(work), stem, run.path)
        started = self._started[work] = self._scheduler.start_side_job(job)
        self._submission.record(ExportStarted(step=work.step, loss=work.loss, side_job_id=started.job_id))

    def warn(self, error: StaffelError | OSError) -> None:
        will_ask_again = isinstance(error, NoAnswerError) and not self._is_stopping.is_set()
        if not self._has_warned and not will_ask_again:
            self._has_warned = True
            advice = "`staffel export RUN --pending` on a login node catches up."
            self._submission.warn(f"A checkpoint's export could not be started. {explained(error)} {advice}")

    def finish(self) -> None:
        """Start the last exports. Without Slurm no allocation idles meanwhile, so the job also waits for them."""
        self._poll_last_time(_LAST_POLL_SECONDS)
        for started in list(self._started.values()):
            if started.process:
                started.process.wait()

    def _needs_start(self, export: PendingExport) -> bool:
        starts = self._submission.run.state().exports(ExportStarted, export.step, export.loss)
        # The tries are counted per submission, since a new submit may have fixed what was wrong.
        if sum(start.submission == self._submission.number for start in starts) >= _TRIES:
            return False
        if starts and (job_id := starts[-1].side_job_id):
            return not self._scheduler.is_in_queue(job_id)
        process = self._started[export].process if export in self._started else None
        return process is None or process.poll() is not None

    def _command(self, export: PendingExport) -> list[str]:
        submission = self._submission
        variables = single_process_variables("export")
        variables |= {name: os.environ[name] for name in _JOB_VARIABLES if name in os.environ}
        if self._rank_command:
            converter = self._rank_command.for_module(_CONVERTER).words
        else:
            converter = ["env", f"PYTHONPATH={submission.code}", sys.executable, "-B", "-m", _CONVERTER]
        claim = [f"{name}={value}" for name, value in submission.claim_variables.items()]
        program = [sys.executable, "-B", "-S", "-u", str(submission.code / "staffel/supervise/tasks/export_job.py")]
        return ["env", *claim, *program, str(submission.path), str(export.step), json.dumps(variables), *converter]
