"""Checks what a job needs of the machine that it is submitted from: Slurm, the image, a place for the run."""

import importlib.util
import os
import shutil
from pathlib import Path

from staffel.cluster.container.runtime import find_runtime
from staffel.cluster.scheduler.inherited_variables import dropped_defaults
from staffel.run.checkpoints import committed
from staffel.run.directory import Run
from staffel.spec.findings import Findings
from staffel.spec.loading.interpolation import UNSET_PREFIX
from staffel.spec.notation import parse_indices
from staffel.spec.schema.keys import PathText
from staffel.spec.schema.trainer import Spec
from staffel.storage.archive import Archive
from staffel.submit.checks.driver import check_driver
from staffel.submit.checks.file_systems import check_storage, stage_directory
from staffel.submit.checks.wandb_setup import check_tracking
from staffel.system import permissions


def check_surroundings(spec: Spec, findings: Findings) -> None:
    if spec.on_slurm and not shutil.which("sbatch"):
        findings.error_unless_dry_run(
            ("site.profile", "fallback_site"),
            f"the site is {spec.site.name}, and this machine has no sbatch. Submit on its login node, "
            "see the script with --dry-run, or train here with site=local.",
        )
    if spec.on_slurm:
        for default in dropped_defaults(os.environ):
            findings.warn(
                (), f"{default} is dropped, since it would beat the script. If you want it, put it under job."
            )
    _image(spec, findings)
    check_driver(spec, findings)
    _profiler(spec, findings)
    check_tracking(spec, findings)
    check_storage(spec, findings)
    if findings.is_usable("run_dir"):
        _run_directory(spec, findings)
    places = {"checkpoint.archive": spec.checkpoint.archive, "tensorboard.dir": spec.tensorboard.dir}
    if spec.data.stage != "none":
        staged = Path(stage_directory(spec))
        # A colleague may have made it, and then this user's copies go beside it.
        places["data.stage_dir"] = PathText(
            str(permissions.per_user_directory(staged) if permissions.belongs_to_a_colleague(staged) else staged)
        )
    for key, place in places.items():
        if place and UNSET_PREFIX not in place and not _is_writable(nearest := _nearest(Path(place))):
            findings.error_unless_dry_run(
                key, f"{place} cannot be written under {nearest}. Set {key} to a place of yours."
            )


def _image(spec: Spec, findings: Findings) -> None:
    image, python = spec.container.image, spec.job.python
    if image and image.startswith(UNSET_PREFIX):
        return
    if image and not os.access(image, os.R_OK):
        findings.error_unless_dry_run(
            "container.image", f"container.image={image} does not exist, or cannot be read. Correct the path."
        )
    if image and not spec.job.setup and not find_runtime(runtime := spec.container.runtime):
        findings.error_unless_dry_run(
            "container.image", f"this machine has no {runtime}. Load its module, or do that in job.setup."
        )
    for path in spec.container.binds if image else ():
        if not os.path.exists(path):  # noqa: PTH110
            findings.error_unless_dry_run("container.binds", f"container.binds names {path}, which does not exist.")
    if python and not image and not spec.job.setup and not shutil.which(python):
        findings.error_unless_dry_run("job.python", f"job.python={python} is not a program. Correct the path.")
    if python and "/" in python and not python.startswith("/"):
        findings.error(
            "job.python", f"job.python={python} is relative, and the job runs elsewhere. Give the whole path."
        )


def _profiler(spec: Spec, findings: Findings) -> None:
    """What an image or a module brings is not known here."""
    profile = spec.profile
    if profile.tool == "nsys" and not spec.container.image:
        if not spec.job.setup and "PATH" not in spec.env and not shutil.which(profile.nsys):
            findings.error_unless_dry_run(
                ("profile.tool", "profile.nsys"),
                f"this machine has no {profile.nsys}. Load its module in job.setup, name it in profile.nsys, "
                "or use profile.tool=torch.",
            )
        if not (spec.on_gpus or spec.job.python or "PYTHONPATH" in spec.env or importlib.util.find_spec("nvtx")):
            findings.error_unless_dry_run(
                "profile.tool", "without a GPU, nsys needs the package nvtx. Install that with pip."
            )
    if profile.tool and findings.is_usable("run_dir") and (run := Run(Path(spec.run_dir))).exists():
        done = max((each.step for each in committed.resumable(run)), default=0)
        if done >= parse_indices(profile.steps)[-1]:
            findings.warn(
                "profile.steps", f"the run is at step {done}, past profile.steps. Name later ones, or no profile.tool."
            )


def _nearest(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


def _is_writable(directory: Path) -> bool:
    return directory.is_dir() and os.access(directory, os.W_OK | os.X_OK)


def _run_directory(spec: Spec, findings: Findings) -> None:
    keys, path = ("run_dir", "site.scratch", "name"), Path(spec.run_dir)
    try:
        if not _is_writable(nearest := _nearest(path)):
            findings.error_unless_dry_run(
                keys, f"the run cannot be written under {nearest}. Set run_dir to a place of yours."
            )
        elif nearest == path and not Run(path).exists() and any(path.glob("[!.]*")) and not _is_archived(spec):
            findings.error(keys, f"{path} holds files and is not a run. Set run_dir to a new directory.")
    except OSError as error:
        findings.reject("run_dir", f"the run cannot be written at {path}: {error.strerror}. Set another run_dir.")


def _is_archived(spec: Spec) -> bool:
    """A purge takes the oldest files first, and the one that marks a run is among those."""
    return bool((archive := Archive.from_spec(spec)) and archive.source_run() == Run(Path(spec.run_dir)))
