"""One `wandb.init` to its `finish`. Only this module imports the client."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from staffel.cluster import wandb_access
from staffel.errors import StaffelError
from staffel.spec.schema.trainer import Spec
from staffel.system import atomic, permissions
from staffel.tracking.metric_history import Line, Mark, scalars
from staffel.tracking.wandb_config import config

# These would name another run or place, drop the steps' numbers, prompt, or go through another program's client.
_FOREIGN = re.compile(
    r"WANDB_(RUN_ID|NAME|PROJECT|RESUME(_FROM)?|FORK_FROM|SWEEP_.*|LAUNCH.*|CONFIG_PATHS|ROOT_DIR|DISABLED"
    r"|SYNC_TENSORBOARD|RELOGIN|SERVICE)"
)
_FILES = ("WANDB_IDENTITY_TOKEN_FILE", "WANDB_CREDENTIALS_FILE", "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE")
_OWN_PLACES = ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_ARTIFACT_DIR", "WANDB_DIR")
_PATIENCE_SECONDS = {"WANDB_INIT_TIMEOUT": "30", "WANDB_FINISH_TIMEOUT": "300"}
_SETTINGS: dict[str, Any] = {
    # They would describe the machine that uploads, and ask a cloud's metadata address.
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "disable_git": True,
    "disable_code": True,
    "disable_job_creation": True,
    "console": "off",
    "symlink": False,
    "finish_timeout_raises": True,
    # The default is to try for a week, in silence.
    "x_file_stream_retry_max": 6,
}


class WandbError(StaffelError):
    cause = "network"


@dataclass(frozen=True)
class Place:
    server: str | None  # None is offline.
    entity: str | None
    project: str


class Session:
    """The client's files lie in a private temporary directory, so neither the run nor a home gets its debug logs."""

    def __init__(self, spec: Spec, place: Place, run_id: str, rewind_to: int | None = None) -> None:
        self._key = wandb_access.api_key(spec)
        if place.server and not wandb_access.can_log_in(spec):
            raise WandbError(f"There is no API key for {place.server}. Run `wandb login`, or export WANDB_API_KEY.")
        self._before, self._directory, self._log_offset = dict(os.environ), tempfile.mkdtemp(prefix="staffel-"), 0
        self._run: Any = None
        self._prepare_environment(place)
        try:
            # The client would upload a config-defaults.yaml of the current directory, unmasked.
            with _working_in(self._directory), self._explained():
                self._run = self._init(spec, place, run_id, rewind_to)
                self.entity, self.url = self._run.entity or place.entity, self._run.url if place.server else None
                # `step` is 0 after a resume, until something is logged. The client drops this, as out of order.
                self._run.log({}, step=-1)
                self.last_step = max(0, self._run.step - 1)
                summary, self._log = self._run.summary, Path(self._run.settings.log_internal)
                self.mark = Mark(summary.get("attempt", 0), summary.get("_timestamp", 0.0))
        except BaseException:
            self.close()
            raise

    def log(self, line: Line) -> None:
        when = {"_timestamp": line["time"]} if "time" in line else {}
        with self._explained():
            self._run.log(scalars(line) | when, step=line["step"], commit=True)
        self.last_step = line["step"]

    def show(self, line: Line) -> None:
        """Unlike the history, the summary can be written again."""
        with self._explained():
            values = {"step": line["step"], **scalars(line)}
            self._run.summary.update({f"newest/{name}": value for name, value in values.items()})

    def tag(self, tag: str) -> None:
        with self._explained():
            self._run.tags = (*(self._run.tags or ()), tag)

    def check(self) -> None:
        """When the client gives up on the server, it only logs that, and takes further steps as if all were well."""
        with suppress(FileNotFoundError), self._log.open("rb") as log:
            log.seek(self._log_offset)
            whole = log.read().rpartition(b"\n")[0]
            self._log_offset += len(whole)
            if fatal := re.search(rb"filestream: fatal error:? *(.*)", whole):
                raise self._error(f"The server did not take the steps: {fatal[1].decode(errors='replace')}")

    def finish(self, *, has_failed: bool = False, keep_in: Path | None = None) -> None:
        """Returns once the server has it all. Offline, the run's directory is copied into `keep_in`."""
        written = Path(self._run.settings.sync_dir)
        run, self._run = self._run, None
        try:
            with self._explained():
                run.finish(exit_code=int(has_failed))
            self.check()
            if keep_in:
                _copy_contents(written, keep_in / written.name)
        finally:
            self.close()

    def close(self) -> None:
        try:
            with suppress(Exception):
                if self._run:
                    self._run.finish()
            # It exits if the client's own process has died.
            with suppress(Exception, SystemExit):
                sys.modules["wandb"].teardown()
        finally:
            shutil.rmtree(self._directory, ignore_errors=True)
            os.environ.clear()
            os.environ.update(self._before)

    def _prepare_environment(self, place: Place) -> None:
        for name in list(filter(_FOREIGN.fullmatch, os.environ)):
            del os.environ[name]
        os.environ.update(_PATIENCE_SECONDS | dict(os.environ), WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
        os.environ.update(
            dict.fromkeys(_OWN_PLACES, self._directory), WANDB_MODE="online" if place.server else "offline"
        )
        os.environ.setdefault("WANDB_CREDENTIALS_FILE", f"{self._directory}/credentials.json")
        os.environ.update({name: str(Path(path).absolute()) for name in _FILES if (path := os.environ.get(name))})
        if place.server:
            os.environ["WANDB_BASE_URL"] = place.server
            # The client looks in other entries of a .netrc, and refuses a key beside an identity token.
            if self._key and not os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
                os.environ[wandb_access.KEY_VARIABLE] = self._key

    def _init(self, spec: Spec, place: Place, run_id: str, rewind_to: int | None) -> Any:
        import wandb

        start: dict[str, Any] = (
            {"resume": "allow"} if rewind_to is None else {"resume_from": f"{run_id}?_step={rewind_to}"}
        )
        return wandb.init(
            entity=place.entity,
            project=place.project,
            id=run_id,
            name=spec.name,
            group=spec.wandb.group,
            tags=spec.wandb.tags or None,
            config=config(spec, self._key),
            # W&B's stop button would send this process a Ctrl-C.
            settings=wandb.Settings(**_SETTINGS, stop_fn=lambda: None),
            **(start if place.server else {}),
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """The client's errors have no common base: some are pydantic's, some of sockets, and some are timeouts."""
        try:
            yield
        except ModuleNotFoundError as error:
            raise WandbError(f"{sys.executable} lacks {error.name}. Install Staffel's `wandb` extra.") from None
        except Exception as error:
            raise self._error(str(error) or type(error).__name__) from None

    def _error(self, text: str) -> WandbError:
        return WandbError(" ".join(wandb_access.without_key(text, self._key).split())[:500].rstrip(".") + ".")


@contextmanager
def _working_in(directory: str) -> Iterator[None]:
    before = os.open(".", os.O_PATH)
    os.chdir(directory)
    try:
        yield
    finally:
        os.chdir(before)
        os.close(before)


def _copy_contents(source: Path, target: Path) -> None:
    """`copytree` would bring the temporary directory's modes, and so drop the group that the target inherits."""
    permissions.make_directory(target)
    for path in source.iterdir():
        if path.is_file():
            with path.open("rb") as original, atomic.writing(target / path.name, permissions.EVERYONE) as copy:
                shutil.copyfileobj(original, copy)
        elif path.name not in ("logs", "tmp"):
            _copy_contents(path, target / path.name)
