"""Starts a side job for each checkpoint that is due for export. The job that trains never waits for one."""

import json
import os
import shlex
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from staffel.cluster.scheduler import slurm
from staffel.cluster.scheduler.inherited_variables import scrubbed
from staffel.cluster.scheduler.side_jobs import sbatch_options
from staffel.errors import NoAnswerError, StaffelError, explained
from staffel.run.directory import Submission
from staffel.supervise.tasks.background import LOWEST_PRIORITY, alone, as_a_rank
from staffel.supervise.tasks.exports import Due, outstanding

_LOOK_SECONDS = 30
_LAST_LOOK_SECONDS = 30
_TRIES = 3
_CONVERTER = "staffel.convert"
# What `entry.py` and `rank.sh` need to start a process as they would a rank.
_OF_THE_JOB = ("STAFFEL_CONTAINER_GETS", "STAFFEL_PACKAGES", "STAFFEL_IMAGE", "STAFFEL_NODE_COPIES")


class Exporter:
    def __init__(self, submission: Submission, rank_command: list[str]) -> None:
        self._submission, self._rank_command, self._spec = submission, rank_command, submission.spec()
        self._is_wanted = self._spec.checkpoint.export and not (submission.is_check or submission.is_bench)
        self._is_ending = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="exporter", daemon=True)
        self._children: dict[Due, subprocess.Popen[bytes]] = {}
        self._has_warned = False

    def start(self) -> None:
        if self._is_wanted and not self._thread.ident:
            self._thread.start()

    def finish(self) -> None:
        """Without Slurm there is no allocation to idle, and the run is over when its exports are."""
        with suppress(OSError):
            if not self._thread.ident and all(it["event"] != "ended" for it in self._submission.events()):
                return
        self._is_ending.set()
        self.start()
        if self._thread.ident:
            self._thread.join(_LAST_LOOK_SECONDS)
        for child in list(self._children.values()):
            child.wait()

    def _keep(self) -> None:
        while not self._is_ending.is_set():
            self._look()
            self._is_ending.wait(_LOOK_SECONDS)
        self._look()

    def _look(self) -> None:
        try:
            self._submission.run.check_claim()
            if self._submission.run.last_submission() == self._submission:
                for due in filter(self._needs_a_start, outstanding(self._submission)):
                    self._start(due)
        except (StaffelError, OSError) as error:
            if not self._has_warned and (self._is_ending.is_set() or not isinstance(error, NoAnswerError)):
                self._has_warned = True
                with suppress(OSError):
                    advice = "`staffel export RUN --pending` on a login node catches up."
                    self._submission.warn(f"A checkpoint's export could not be started. {explained(error)} {advice}")

    def _needs_a_start(self, due: Due) -> bool:
        """Each submit brings new tries, since it may have mended what was wrong."""
        starts = due.among(self._submission.run.events.read(), "export_started")
        if sum(each["submission"] == self._submission.number for each in starts) >= _TRIES:
            return False
        if starts and (job_id := starts[-1]["side_job_id"]) and self._spec.on_slurm:
            return not slurm.is_in_queue(job_id, os.getuid())
        return due not in self._children or self._children[due].poll() is not None

    def _start(self, due: Due) -> None:
        logs = self._submission.run.side_jobs
        logs.mkdir(parents=True, exist_ok=True)
        due.hold(is_held=True)
        if self._spec.on_slurm:
            due.record("export_started", side_job_id=self._queue(due, logs))
            return
        due.record("export_started", side_job_id=None)
        with (logs / f"export-{due.step}.log").open("ab") as log:
            self._children[due] = subprocess.Popen(
                ["nice", "-n", str(LOWEST_PRIORITY), *self._command(due)],
                env=scrubbed(os.environ, for_slurm=False),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _queue(self, due: Due, logs: Path) -> str:
        """Not through submitit, which the supervisor does not have."""
        if not self._spec.site.nodes_can_submit:
            raise StaffelError(f"The compute nodes of {self._spec.site.name} cannot call sbatch.")
        script = logs / f"export-{due.step}.sbatch"
        script.write_bytes(os.fsencode(f"#!/bin/bash\nexec {shlex.join(self._command(due))}\n"))
        options = [f"--job-name={self._spec.name}-export", f"--chdir={self._submission.run.path}"]
        options += [f"--output={slurm.log_pattern(logs / f'export-{due.step}-%j.log')}", *sbatch_options(self._spec)]
        # The job's own TMPDIR goes when the job does.
        return slurm.queue(script, options, {name: it for name, it in os.environ.items() if name != "TMPDIR"})

    def _command(self, due: Due) -> list[str]:
        variables = alone("export") | {name: os.environ[name] for name in _OF_THE_JOB if name in os.environ}
        if self._rank_command:
            converter = as_a_rank(self._rank_command, _CONVERTER)
        else:
            converter = ["env", f"PYTHONPATH={self._submission.code}", sys.executable, "-B", "-m", _CONVERTER]
        claim = [f"{name}={value}" for name, value in self._submission.claim_variables.items()]
        program = [
            "env",
            *claim,
            sys.executable,
            "-B",
            "-S",
            "-u",
            str(self._submission.code / "staffel/supervise/tasks/export_job.py"),
        ]
        return [*program, str(self._submission.path), str(due.step), json.dumps(variables), *converter]
