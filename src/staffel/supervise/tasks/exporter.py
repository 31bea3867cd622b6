"""Starts a side job for each checkpoint that is due for export."""

from collections.abc import Iterable

from staffel.cluster.rank_command import RankCommand
from staffel.cluster.scheduler.side_jobs import SideJob, StartedSideJob
from staffel.run.checkpoints.pending_work import TRIES
from staffel.run.directory import Submission
from staffel.run.events import ExportStarted
from staffel.supervise.tasks.exports import PendingExport, pending_exports
from staffel.supervise.tasks.side_job_task import LAST_POLL_SECONDS, SideJobTask


class Exporter(SideJobTask[PendingExport]):
    kind, script, module = PendingExport.kind, "export_job.py", "staffel.convert"
    command_that_catches_up = "`staffel export RUN --pending`"

    def __init__(self, submission: Submission, rank_command: RankCommand) -> None:
        super().__init__(submission, rank_command)
        self._started: dict[PendingExport, StartedSideJob] = {}

    @property
    def is_wanted(self) -> bool:
        return self._spec.checkpoint.export

    def needing_a_job(self) -> Iterable[PendingExport]:
        return filter(self._needs_start, pending_exports(self._submission))

    def run(self, work: PendingExport) -> None:
        run = self._submission.run
        work.set_held(is_held=True)
        self._scheduler.check_job_can_submit()
        name, stem = f"{self._spec.name}-export", run.side_jobs / f"export-{work.step}"
        job = SideJob(name, self._command(str(work.step)), stem, run.path)
        started = self._started[work] = self._scheduler.start_side_job(job)
        self._submission.record(ExportStarted(step=work.step, loss=work.loss, side_job_id=started.job_id))

    def finish(self) -> None:
        """Start the last exports. Without Slurm no allocation idles meanwhile, so the job also waits for them."""
        self._poll_last_time(LAST_POLL_SECONDS)
        for started in list(self._started.values()):
            if started.process:
                started.process.wait()

    def _needs_start(self, export: PendingExport) -> bool:
        starts = self._submission.run.state().about_weights(ExportStarted, export.step, export.loss)
        if sum(start.submission == self._submission.number for start in starts) >= TRIES:
            return False
        if starts and (job_id := starts[-1].side_job_id):
            return not self._scheduler.is_in_queue(job_id)
        process = self._started[export].process if export in self._started else None
        return process is None or process.poll() is not None
