"""Checks that the machine which submits a job has Slurm, and the image or the Python that the ranks need."""

import os
import shutil

from staffel.cluster.container.runtime import find_runtime
from staffel.cluster.scheduler.inherited_variables import dropped_defaults
from staffel.spec.findings import Findings
from staffel.spec.loading.interpolation import UNSET_PREFIX
from staffel.spec.schema.launch import LaunchSpec


def check_slurm(spec: LaunchSpec, findings: Findings) -> None:
    if not spec.on_slurm:
        return
    if not shutil.which("sbatch"):
        findings.error_unless_dry_run(
            ("site.profile", "fallback_site"),
            f"the site is {spec.site.name}, and this machine has no sbatch. Submit on its login node, "
            "see the script with --dry-run, or train here with site=local.",
        )
    for default in dropped_defaults(os.environ):
        findings.warn((), f"{default} is dropped, since it would beat the script. If you want it, put it under job.")


def check_image_and_python(spec: LaunchSpec, findings: Findings) -> None:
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
