"""Runs a job's uploads to W&B and TensorBoard, each in its own process, so that no hang or crash reaches training."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from staffel.cluster import wandb_access
from staffel.cluster.rank_command import RankCommand, single_process_variables
from staffel.errors import StaffelError, explained
from staffel.run.directory import Submission
from staffel.run.events import Ended, HandedOver, Left
from staffel.supervise.tasks.checkpoint_task import CheckpointTask, lower_priority
from staffel.system.processes import die_with_parent

WARNING_PREFIX = "trouble: "
_MODULE = "staffel.tracking.uploader"
_TENSORBOARD, _WANDB = "TensorBoard", "W&B"
_ADVICE = "Training is not affected. `staffel sync` on a login node catches up."
# How long an exiting job waits for the uploaders. A hand-over needs less, since the successor catches up.
_END_SECONDS, _HAND_OVER_SECONDS = 20, 5
_TO_REACH_THE_SERVER = re.compile(r"WANDB_.*|(?i:(https?|no|all)_proxy)|SSL_CERT_(FILE|DIR)|REQUESTS_CA_BUNDLE")


class Uploads(CheckpointTask[str]):
    """Starts one uploader for each tracker. That process follows the run by itself until it is told to leave."""

    def __init__(self, submission: Submission, rank_command: RankCommand) -> None:
        super().__init__(submission)
        self._rank_command = rank_command
        self._key = wandb_access.api_key(self._spec)
        # The ranks do not need the API key, and Nsight Systems would write their environment into the run.
        os.environ.pop(wandb_access.KEY_VARIABLE, None)
        self._leave_file = submission.run.trackers / f".leave-{os.urandom(4).hex()}"
        self._uploaders: list[_Uploader] = []
        self._unstarted = [] if submission.is_check or submission.is_bench else [_TENSORBOARD, _WANDB]

    def due(self) -> list[str]:
        directory = self._spec.tensorboard.dir
        is_wanted = {
            _TENSORBOARD: directory and not self._spec.site.is_login_only(directory),
            _WANDB: wandb_access.jobs_upload(self._spec),
        }
        return [title for title in self._unstarted if is_wanted[title]]

    def run(self, work: str) -> None:
        self._unstarted.remove(work)
        command = [sys.executable, "-B", "-m", _MODULE]
        environment = {**os.environ, "PYTHONPATH": str(self._submission.code)}
        if work == _WANDB:
            if self._rank_command:
                command, environment = self._rank_command.for_module(_MODULE).words, self._rank_environment()
            environment = self._with_access(environment)
        arguments = [str(self._submission.path), "wandb" if work == _WANDB else "tensorboard", str(self._leave_file)]
        uploader = _Uploader(self._submission, work, self._key)
        if uploader.start([*command, *arguments], environment):
            self._uploaders.append(uploader)

    def warn(self, error: StaffelError | OSError) -> None:
        if not self._has_failed:
            self._submission.warn(f"An uploader could not be started. {explained(error)} {_ADVICE}")

    def finish(self) -> None:
        """Tell the uploaders to send the rest and leave, and kill those that take too long."""
        with suppress(OSError):
            state = self._submission.state()
            if self._thread.ident or isinstance(state.last(Ended, Left, HandedOver), Ended):
                self._poll_last_time(_HAND_OVER_SECONDS)
            if self._uploaders:
                self._leave_file.parent.mkdir(exist_ok=True)
                self._leave_file.touch()
                until = time.monotonic() + (_END_SECONDS if state.has_ended else _HAND_OVER_SECONDS)
                for uploader in self._uploaders:
                    uploader.end(until, is_last=state.has_ended)
                self._leave_file.unlink()

    def _rank_environment(self) -> dict[str, str]:
        environment = {name: value for name, value in os.environ.items() if name != "STAFFEL_DERIVE_PINNING"}
        if packages := environment.get("STAFFEL_PACKAGES"):
            environment["STAFFEL_PACKAGES"] = f"{Path(packages, 'wandb-client')}:{packages}"
        return environment | single_process_variables("upload")

    def _with_access(self, environment: dict[str, str]) -> dict[str, str]:
        """Add W&B's server and key. A container gets them through an unnamed file, and never on a command line."""
        found = {**environment, "WANDB_BASE_URL": wandb_access.server(self._spec)}
        if self._key and not found.get("WANDB_IDENTITY_TOKEN_FILE"):
            found[wandb_access.KEY_VARIABLE] = self._key
        if "STAFFEL_CONTAINER_GETS" in found:
            found["STAFFEL_CONTAINER_GETS"] += " " + " ".join(filter(_TO_REACH_THE_SERVER.fullmatch, found))
        return found


class _Uploader:
    """One uploader's process. Of all that it prints, at most one warning reaches the log."""

    def __init__(self, submission: Submission, title: str, key: str | None) -> None:
        self._submission, self._title, self._key = submission, title, key
        self._may_warn = threading.Lock()
        self._has_started: Future[bool] = Future()

    def start(self, command: list[str], environment: dict[str, str]) -> bool:
        # The process dies with the thread that started it, so that thread stays alive and reads the output.
        self._listener = threading.Thread(target=self._run, args=(command, environment), name="uploader", daemon=True)
        self._listener.start()
        return self._has_started.result()

    def end(self, until: float, *, is_last: bool) -> None:
        try:
            self._process.wait(max(0, until - time.monotonic()))
        except subprocess.TimeoutExpired:
            if is_last:
                self._warn(f"{self._title} is not up to date. The job could not wait for it.")
            self._may_warn.acquire(blocking=False)
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._listener.join(1)

    def _run(self, command: list[str], environment: dict[str, str]) -> None:
        try:
            self._process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                start_new_session=True,
                preexec_fn=_prepare_child,
            )
        except (OSError, subprocess.SubprocessError) as error:
            self._warn(f"{self._title} is not up to date. Its uploader did not start: {error}.")
            return self._has_started.set_result(False)
        self._has_started.set_result(True)
        self._listen()

    def _listen(self) -> None:
        last = ""
        with self._process as process:
            for line in filter(None, map(str.strip, process.stdout or ())):
                last = line
                if line.startswith(WARNING_PREFIX):
                    self._warn(line.removeprefix(WARNING_PREFIX))
        if status := self._process.returncode:
            self._warn(f"{self._title} is not up to date. Its uploader ended with status {status}: {last[:300]}")

    def _warn(self, message: str) -> None:
        if self._may_warn.acquire(blocking=False):
            with suppress(OSError):
                self._submission.warn(f"{wandb_access.without_key(message, self._key)} {_ADVICE}")


def _prepare_child() -> None:
    die_with_parent()
    lower_priority()
