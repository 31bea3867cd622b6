"""A job's uploads to W&B and TensorBoard. Each has a process of its own, so that no hang or crash reaches training."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from staffel.cluster import wandb_access
from staffel.run.directory import Submission
from staffel.supervise.tasks.background import alone, as_a_rank, step_back
from staffel.system.processes import die_with_parent

TROUBLE = "trouble: "
_MODULE = "staffel.tracking.uploader"
# After a hand-over, the successor catches up.
_END_SECONDS, _HAND_OVER_SECONDS = 20, 5
_TO_REACH_THE_SERVER = re.compile(r"WANDB_.*|(?i:(https?|no|all)_proxy)|SSL_CERT_(FILE|DIR)|REQUESTS_CA_BUNDLE")


class Tracker:
    def __init__(self, submission: Submission, rank_command: list[str]) -> None:
        self._submission, self._rank_command, self._spec = submission, rank_command, submission.spec()
        self._key = wandb_access.api_key(self._spec)
        # The ranks have no use for it, and Nsight Systems would write their environment into the run.
        os.environ.pop(wandb_access.KEY_VARIABLE, None)
        self._leave_file = submission.run.trackers / f".leave-{os.urandom(4).hex()}"
        self._uploaders: list[_Uploader] | None = None

    def start(self) -> None:
        self._uploaders = []
        if self._submission.is_check or self._submission.is_bench:
            return
        here = [sys.executable, "-B", "-m", _MODULE, str(self._submission.path)]
        own = {**os.environ, "PYTHONPATH": str(self._submission.code)}
        if (directory := self._spec.tensorboard.dir) and not self._spec.site.hides(directory):
            self._start("TensorBoard", [*here, "tensorboard"], own)
        if wandb_access.jobs_upload(self._spec):
            command, environment = (self._as_a_rank(), self._of_a_rank()) if self._rank_command else (here, own)
            self._start("W&B", [*command, "wandb"], self._with_access(environment))

    def finish(self) -> None:
        with suppress(OSError):
            ends = [it["event"] for it in self._submission.events() if it["event"] in ("ended", "left", "handed_over")]
            has_ended = "ended" in ends
            # The job before may have died between the last step and its upload.
            if self._uploaders is None and ends[-1:] == ["ended"]:
                self.start()
            if self._uploaders:
                self._leave_file.parent.mkdir(exist_ok=True)
                self._leave_file.touch()
                until = time.monotonic() + (_END_SECONDS if has_ended else _HAND_OVER_SECONDS)
                for uploader in self._uploaders:
                    uploader.end(until, is_last=has_ended)
                self._leave_file.unlink()

    def _start(self, title: str, command: list[str], environment: dict[str, str]) -> None:
        uploader = _Uploader(self._submission, title, self._key)
        if uploader.start([*command, str(self._leave_file)], environment):
            self._uploaders = [*(self._uploaders or ()), uploader]

    def _as_a_rank(self) -> list[str]:
        return [*as_a_rank(self._rank_command, _MODULE), self._rank_command[-1]]

    def _of_a_rank(self) -> dict[str, str]:
        environment = {name: value for name, value in os.environ.items() if name != "STAFFEL_DERIVE_PINNING"}
        if packages := environment.get("STAFFEL_PACKAGES"):
            environment["STAFFEL_PACKAGES"] = f"{Path(packages, 'wandb-client')}:{packages}"
        return environment | alone("upload")

    def _with_access(self, environment: dict[str, str]) -> dict[str, str]:
        """A container gets its variables through a file without a name, and never on a command line."""
        found = {**environment, "WANDB_BASE_URL": wandb_access.server(self._spec)}
        if self._key and not found.get("WANDB_IDENTITY_TOKEN_FILE"):
            found[wandb_access.KEY_VARIABLE] = self._key
        if "STAFFEL_CONTAINER_GETS" in found:
            found["STAFFEL_CONTAINER_GETS"] += " " + " ".join(filter(_TO_REACH_THE_SERVER.fullmatch, found))
        return found


class _Uploader:
    """Of all that its process prints, one warning reaches the log."""

    def __init__(self, submission: Submission, title: str, key: str | None) -> None:
        self._submission, self._title, self._key = submission, title, key
        self._may_warn = threading.Lock()
        self._listener = threading.Thread(target=self._listen, name="tracker", daemon=True)

    def start(self, command: list[str], environment: dict[str, str]) -> bool:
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
            return False
        self._listener.start()
        return True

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

    def _listen(self) -> None:
        last = ""
        with self._process as process:
            for line in filter(None, map(str.strip, process.stdout or ())):
                last = line
                if line.startswith(TROUBLE):
                    self._warn(line.removeprefix(TROUBLE))
        if status := self._process.returncode:
            self._warn(f"{self._title} is not up to date. Its uploader ended with status {status}: {last[:300]}")

    def _warn(self, message: str) -> None:
        if self._may_warn.acquire(blocking=False):
            with suppress(OSError):
                advice = "Training is not affected. `staffel sync` on a login node catches up."
                self._submission.warn(f"{wandb_access.without_key(message, self._key)} {advice}")


def _prepare_child() -> None:
    die_with_parent()
    step_back()
