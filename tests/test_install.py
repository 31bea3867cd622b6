"""Staffel as a centre installs it: in a new environment, with no checkout to fall back on."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, series
from support.colleagues import opening_mounts

from staffel.run.directory import Run

pytestmark = pytest.mark.slow
PINS = ROOT / "launch/pins.txt"
SHORT = ("train.steps=12", "optim.warmup_steps=2", "job.ranks_per_node=1")


def run(*command, status=0, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | options.pop("env", {})
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout


def copy_of_the_checkout(target):
    left_out = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, target, symlinks=True, ignore=left_out)


def install(prefix, *requirements):
    """Compiling torch's files beforehand would take longer than the rest."""
    run(sys.executable, "-m", "pip", "--python", prefix / "bin/python", "install", "--no-compile", *requirements)


def installed_in(prefix):
    return {path.name for path in prefix.glob("lib/*/site-packages/*")}


def assert_learns(directory):
    losses = series(Run(directory))
    assert len(losses) == 12
    assert losses[-1] < losses[0] - 1


def assert_submits_a_container_run(submit, venv, **variables):
    """Apptainer is a stand-in, which shows that the job got as far as calling it. tests/cluster has the real one."""
    (apptainer := Path("apptainer")).write_text('#!/bin/sh\necho "apptainer $*"\n')
    apptainer.chmod(0o755)
    Path("torch.sif").touch()
    environment = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", **variables}
    run(submit, "configs/tiny.yaml", "name=boxed", "container.image=torch.sif", env=environment, status=1)
    assert f"{Path.cwd()}/torch.sif bash" in Path("runs/boxed/attempts/1/rank-0.log").read_text()
    assert "omegaconf" in installed_in(venv)
    assert not installed_in(venv) & {"torch", "megatron"}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    source = copy_of_the_checkout(directory / "source")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", directory, source)
    shutil.rmtree(source)
    return next(directory.glob("*.whl")).as_uri()


@pytest.fixture
def repository(tmp_path):
    source = copy_of_the_checkout(tmp_path / "source")
    author = ("-c", "user.name=Staffel", "-c", "user.email=staffel@example.org")
    for command in (["init"], ["add", "."], [*author, "commit", "--message=Everything"]):
        run("git", *command, cwd=source)
    # pip 23 takes no URL without a host.
    return f"git+file://localhost{source}"


@pytest.mark.parametrize("origin", ["wheel", pytest.param("repository", marks=pytest.mark.long)])
def test_an_install_submits_without_torch_and_trains_with_the_extra(origin, request, tmp_path):
    url, venv = request.getfixturevalue(origin), tmp_path / "an env"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    install(venv, "-c", PINS, f"staffel @ {url}")
    assert run(venv / "bin/submit", "--version") == run(venv / "bin/staffel", "--version") == "staffel 0.1.0\n"
    assert "Apache License" in next(venv.glob("lib/*/site-packages/staffel-*/licenses/LICENSE")).read_text()
    assert_submits_a_container_run(venv / "bin/submit", venv)
    assert "`train` extra" in json.loads(run(venv / "bin/submit", "tiny", "--json", status=2))["error"]

    install(venv, "-c", PINS, f"staffel[train] @ {url}")
    run(venv / "bin/submit", "tiny", *SHORT)
    assert_learns(tmp_path / "runs/tiny")
    commit = Run(tmp_path / "runs/tiny").require_submission().read("source")["commit"]
    assert commit == (run("git", "-C", "source", "rev-parse", "HEAD").strip() if origin == "repository" else None)
    shutil.rmtree(venv)


@pytest.mark.long
def test_a_bare_clone_submits_a_container_run_without_installing_torch(tmp_path):
    clone, venv = copy_of_the_checkout(tmp_path / "a clone"), tmp_path / "venv"
    assert_submits_a_container_run(clone / "launch/submit", venv, STAFFEL_VENV=str(venv))


@pytest.mark.parametrize(
    "python", ["3.10", *(pytest.param(it, marks=pytest.mark.long) for it in ("3.11", "3.12", "3.13"))]
)
def test_an_ordinary_user_launches_from_a_read_only_install(python, wheel, tmp_path, cannot_run):
    """The commands and the supervisor run on that Python, with the newest packages that it gets. The ranks use ours."""
    if os.geteuid() or not shutil.which("micromamba"):
        cannot_run("needs root, and micromamba for the other Pythons")
    prefix, home = tmp_path / "centre", tmp_path / "a home"
    run("micromamba", "create", "--yes", "--prefix", prefix, "--channel", "conda-forge", f"python={python}")
    install(prefix, wheel)
    home.mkdir()
    os.chown(home, 65534, 65534)
    commands = [
        ["submit", "tiny", *SHORT, f"job.python={sys.executable}"],
        ["submit", "teuken7b", "--dry-run"],
        ["staffel", "plan", "teuken7b"],
        ["staffel", "schema"],
        *(["staffel", command, "tiny"] for command in ("status", "logs", "diagnose")),
        ["staffel", "stage", "runs/tiny/checkpoints", "copy"],
        ["staffel", "--help"],
    ]
    login = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "env", "-i", f"HOME={home}"]
    slurm_conf = shutil.copy(os.environ["SLURM_CONF"], tmp_path)
    login += [f"PATH={prefix}/bin:/usr/bin:/bin", f"SLURM_CONF={slurm_conf}", "CUDA_VISIBLE_DEVICES="]
    script = [
        *opening_mounts([Path(each).resolve() for each in (sys.base_prefix, sys.prefix, tmp_path)]),
        shlex.join(["mount", "--bind", "-o", "ro", str(prefix), str(prefix)]),
        shlex.join(["cd", str(home)]),
        *(shlex.join([*login, *command]) for command in commands),
    ]
    run("unshare", "--mount", "sh", "-ec", "\n".join(script))
    assert_learns(home / "runs/tiny")
    assert f"{prefix}/bin/python" in (home / "runs/tiny/job.sbatch").read_text()
    assert (home / "runs/tiny/metrics.jsonl").stat().st_uid == 65534
    shutil.rmtree(prefix)
