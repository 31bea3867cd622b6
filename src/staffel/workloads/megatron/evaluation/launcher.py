"""Starts `staffel.convert.harness` from a login node: in Staffel's own Python, or in the ranks' Python and image."""

import dataclasses
import importlib.util
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

import staffel
from staffel.bundled.extras import ensure_extra
from staffel.cluster.container.apptainer import added_packages, container_lines
from staffel.cluster.container.runtime import find_runtime
from staffel.cluster.rank_command import single_process_variables
from staffel.cluster.scheduler.inherited_variables import without_job_variables
from staffel.cluster.script import job_sets_up_python, quote, quote_value, rank_python
from staffel.errors import InputError
from staffel.run.directory import SECRETS
from staffel.run.evaluation.request import PROGRAM, Answer, Request
from staffel.run.files.journal import tail
from staffel.run.identity import CLAIM_VARIABLE
from staffel.spec.schema.keys import PathText
from staffel.spec.schema.launch import LaunchSpec
from staffel.system import permissions, processes

# What a download needs from the user's environment, besides the variables of Hugging Face's libraries.
_NETWORK_VARIABLES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE")
_QUOTED_LINES = 5


def can_run_ranks_python(spec: LaunchSpec) -> bool:
    """Whether this machine can start the ranks' Python. A login node never runs a job's own set-up."""
    if spec.on_slurm and job_sets_up_python(spec):
        return False
    if image := spec.container.image:
        return os.access(image, os.R_OK) and bool(find_runtime(spec.container.runtime))
    return bool(spec.job.setup or shutil.which(rank_python(spec)))


def ensure_own_harness() -> None:
    if not ensure_extra("eval", module="lm_eval"):
        raise InputError(f"{sys.executable} lacks lm-evaluation-harness. Install Staffel with its `eval` extra.")


def uses_own_python(spec: LaunchSpec) -> bool:
    return not (spec.container.image or spec.job.python or job_sets_up_python(spec))


def needs_ranks_python(spec: LaunchSpec) -> bool:
    """Whether an evaluation on this machine starts the image or the Python that the spec names."""
    return not (importlib.util.find_spec("lm_eval") or uses_own_python(spec))


def ask_here(
    spec: LaunchSpec, request: Request, work_dir: Path, variables: Mapping[str, str] = {}, *, is_for_a_job: bool
) -> Answer:
    """Run the harness on this machine, and return its answer.

    A request that prepares a job goes to the ranks' Python, which is thereby checked, and its output is not shown.
    Another goes there only if Staffel's own Python lacks the harness.
    """
    wants_ranks_python = is_for_a_job or needs_ranks_python(spec)
    environment = without_job_variables(os.environ, for_slurm=False) | dict(variables)
    if wants_ranks_python and not uses_own_python(spec) and can_run_ranks_python(spec):
        environment["HF_HOME"] = str(_hugging_face_home())
        caches = [environment[name] for name in _CACHE_VARIABLES if environment.get(name)]
        for cache in caches if spec.container.image else ():
            with permissions.using_own_umask():
                Path(cache).mkdir(parents=True, exist_ok=True)
        command = ranks_python_command(spec, request, work_dir, caches, is_on_a_node=not spec.on_slurm)
    else:
        ensure_own_harness()
        command = [sys.executable, "-B", "-u", "-m", PROGRAM, str(work_dir)]
    request.write(work_dir)
    with (log_path := work_dir / "log").open("wb") as log:
        output: IO[bytes] | int = log if is_for_a_job else 2
        status = processes.call_to_its_end(command, env=environment, cwd=work_dir, stdout=output, stderr=output)
    last_lines = "".join(f"\n  {line}" for line in tail(log_path, _QUOTED_LINES))
    return Answer.read(work_dir, f"lm-evaluation-harness has ended with status {status}.{last_lines}")


def ranks_python_command(
    spec: LaunchSpec, request: Request, work_dir: Path, paths: Iterable[str], *, is_on_a_node: bool
) -> list[str]:
    """Return a command that starts the harness as the job script starts a rank. A container also gets `paths`.

    It runs the installed Staffel, since the run's own may be older than evaluations.
    """
    package = work_dir / "code/staffel"
    if not package.exists():
        ignored = shutil.ignore_patterns("__pycache__", "configs", "assets", "slurm")
        shutil.copytree(Path(staffel.__file__).parent, package, ignore=ignored, copy_function=shutil.copyfile)
    named = (str(work_dir), request.task_set, request.task_dir, request.copy_datasets_to, *paths)
    binds = [path for path in named if path and Path(path).exists()]
    # `job.setup` and `env` may hold secrets. Sharing a run opens all of its files, except in a directory of this name.
    (script := work_dir / SECRETS / "harness.sh").parent.mkdir(mode=0o700, exist_ok=True)
    script.unlink(missing_ok=True)
    with open(script, "w", errors="surrogateescape", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.writelines(f"{line}\n" for line in _script(spec, request, work_dir, binds, is_on_a_node=is_on_a_node))
    return ["bash", str(script)]


def _script(
    spec: LaunchSpec, request: Request, work_dir: Path, binds: list[str], *, is_on_a_node: bool
) -> Iterator[str]:
    yield from ("set -eo pipefail", "unset PYTHONPATH PYTHONHOME", "export PYTHONNOUSERSITE=1")
    has_run = Path(spec.run_dir).is_dir()
    values: dict[str, str | None] = dict(single_process_variables("evaluation"))
    values |= {"STAFFEL_PACKAGES": added_packages(spec), "STAFFEL_GPUS": "0" if request.gpus else None}
    of_spec = {name: entry.value for name, entry in spec.site.env.items()} | spec.env if is_on_a_node else {}
    if is_on_a_node:
        yield from [f"cd {quote(spec.run_dir)}"] * has_run
        yield from spec.job.setup
    if spec.container.image:
        hugging_face = [name for name in os.environ if name.startswith("HF_") and name.isidentifier()]
        passed = ["PYTHONNOUSERSITE", "HF_HOME", CLAIM_VARIABLE, *hugging_face, *_NETWORK_VARIABLES, *of_spec]
        values["STAFFEL_CONTAINER_GETS"] = " ".join(passed)
    for name, value in (of_spec | values).items():
        yield f"unset {name}" if value is None else f"export {name}={quote_value(value)}"
    code = work_dir / "code/staffel"
    # Before its first submit a run has no directory, which a container could not bind.
    in_place = spec if has_run else dataclasses.replace(spec, run_dir=PathText(str(work_dir)))
    container = [word for words, _ in container_lines(in_place, binds, stages_to_nodes=False) for word in words]
    entry = [os.path.realpath(sys.executable), "-B", "-S", code / "cluster/entry.py"]
    wrapper = ["bash", code / "bundled/launch/rank.sh", *["--variables-on-stdin"] * bool(container), work_dir]
    program = [rank_python(spec), "-B", "-u", "-m", PROGRAM, work_dir]
    yield " ".join(["exec", *map(quote, entry), *map(quote_value, container), *map(quote, [*wrapper, *program])])


def _hugging_face_home() -> Path:
    """Return the user's cache and login, which `rank.sh` would otherwise move to a temporary directory."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return Path(os.environ.get("HF_HOME") or cache / "huggingface").expanduser()
