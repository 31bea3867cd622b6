"""Keeps one side job at work while checkpoints wait for their scores.

That job scores them one after the other. So a backlog makes only one temporary export at a time, and cannot use up the
places in the queue that the run's own jobs need.
"""

import subprocess
from collections.abc import Iterable

from staffel.cluster.rank_command import RankCommand
from staffel.run.checkpoints.pending_work import TRIES
from staffel.run.directory import Submission
from staffel.run.evaluation import request
from staffel.run.evaluation.pending import CATCH_UP, PendingEvaluation, pending_evaluations
from staffel.run.evaluation.task_set import EvaluationPlan
from staffel.run.events import Ended, EvaluationQueued
from staffel.supervise.tasks.evaluation_job import start_evaluation_job
from staffel.supervise.tasks.side_job_task import LAST_POLL_SECONDS, SideJobTask
from staffel.workloads.registry import workload_for

# The most jobs that can be in the queue at once: one at work and one for the run's end, each with its stand-by.
MOST_QUEUED = 4


class Evaluator(SideJobTask[PendingEvaluation]):
    kind, script, module = PendingEvaluation.kind, "evaluation_job.py", request.PROGRAM
    command_that_catches_up = CATCH_UP

    def __init__(self, submission: Submission, rank_command: RankCommand) -> None:
        super().__init__(submission, rank_command)
        self._process: subprocess.Popen[bytes] | None = None  # Without Slurm.
        self._jobs_ahead: list[str] = []

    @property
    def is_wanted(self) -> bool:
        return bool(self._spec.evaluation.tasks)

    def needing_a_job(self) -> Iterable[PendingEvaluation]:
        pending = pending_evaluations(self._submission, workload_for(self._submission).steps)
        if not pending or self._is_process_running():
            return []
        job_ids = [event.side_job_id for event in self._submission.run.state().all(EvaluationQueued)[-MOST_QUEUED:]]
        self._jobs_ahead = [job_id for job_id in job_ids if job_id and self._scheduler.is_in_queue(job_id)]
        if self._jobs_ahead:
            return pending[-1:] if self._needs_last_job() else []
        for due in pending:
            # The job counts its own tries. These are for a job that ends before it can.
            queued = self._submission.state().about_weights(EvaluationQueued, due.step, due.loss)
            if sum(not event.after for event in queued) < TRIES:
                return [due]
            due.give_up()
        return []

    def run(self, work: PendingEvaluation) -> None:
        self._scheduler.check_job_can_submit()
        gpus = self._submission.load("evaluation", EvaluationPlan).gpus
        # `rank.sh` adds NVIDIA's forward-compatibility libraries only for a process that has a GPU.
        command = self._command(variables={"STAFFEL_GPUS": "0"} if gpus else {})
        self._process = start_evaluation_job(work, command, "afterany", self._jobs_ahead).process

    def finish(self) -> None:
        """Start the last evaluations. Without Slurm no allocation idles meanwhile, so a finished run waits for them."""
        self._poll_last_time(LAST_POLL_SECONDS)
        ended = self._submission.state().last(Ended) if self._process else None
        while self._process and ended and ended.state == "finished":
            self._process.wait()
            self._process = None
            self._poll()

    def _is_process_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def _needs_last_job(self) -> bool:
        """Whether the run has ended since a job was last queued. That job may have missed the last checkpoint."""
        state = self._submission.state()
        ended = state.last(Ended)
        queued = [event for event in state.all(EvaluationQueued) if not event.is_stand_by]
        return ended is not None and not any(event.time > ended.time for event in queued)
