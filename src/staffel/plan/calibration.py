"""Calibrates `site.speed` by comparing a run's measured step times with the predicted ones."""

import statistics
from dataclasses import dataclass
from pathlib import Path

from staffel.errors import InputError
from staffel.plan.estimate.hardware import Gpu, matching_gpus, require_machine
from staffel.plan.estimate.step_time import step_time
from staffel.run.directory import Run, Submission
from staffel.run.events import Launched
from staffel.run.frozen_plugins import spec_with_plugins
from staffel.spec.findings import Findings
from staffel.spec.loading.load import load_site
from staffel.spec.loading.personal_settings import update_settings

# An attempt's first steps compile kernels and open connections.
WARM_UP_STEPS, LEAST_STEPS = 2, 3


@dataclass(frozen=True)
class Calibration:
    site: str
    gpu_model: str | None  # Set only if the site does not name its GPU model unambiguously.
    steps: int
    measured_seconds: float
    predicted_seconds: float  # Before any calibration.

    @property
    def speed(self) -> float:
        return float(f"{self.predicted_seconds / self.measured_seconds:.4g}")


def calibrate(run: Run, named: Gpu | None) -> Calibration:
    """Compare a run's step times with the plan's. `named` is the GPU that the run had, if its site does not say."""
    submission = run.require_submission()
    spec = spec_with_plugins(submission)
    nodes, seconds = _step_seconds(submission, spec.job.nodes)
    spec = spec.on_nodes(nodes)
    site = load_site(spec.site.profile, [], Findings(dry_run=True)).site
    if site.node.gpus and not spec.on_gpus:
        raise InputError(f"{run.path} trained on CPUs, which says nothing about the GPUs of {site.name}.")
    if named and len(matching_gpus(spec.site.node.gpu_model)) != 1:
        spec.site.node.gpu_model = named.name
    machine, spec.site.speed = require_machine(spec), 1
    gpu_model = machine.gpu.name if named and spec.on_gpus and len(matching_gpus(site.node.gpu_model)) != 1 else None
    predicted = step_time(spec, machine).seconds
    return Calibration(spec.site.name, gpu_model, len(seconds), statistics.median(seconds), predicted)


def store_calibration(calibration: Calibration) -> Path:
    """Write the speed, and the GPU that it holds for, to the personal settings. Return their path."""
    model = {"site.node.gpu_model": calibration.gpu_model} if calibration.gpu_model else {}
    return update_settings(calibration.site, {"site.speed": str(calibration.speed), **model})


def _step_seconds(submission: Submission, full_nodes: int) -> tuple[int, list[float]]:
    """Return the most nodes on which enough steps were timed, and those steps' times.

    Only this submission counts, since an earlier one may have had another layout.
    """
    state = submission.state()
    attempts: dict[int, list[float]] = {number: [] for number in state.attempts}
    for line in submission.run.metrics.read():
        if line.get("attempt") in attempts and line.get("step_seconds") and not line.get("profiled"):
            attempts[line["attempt"]].append(line["step_seconds"])
    launched = {launch.attempt: len(launch.nodes) for launch in state.all(Launched)}
    by_nodes: dict[int, list[float]] = {}
    for number, steps in attempts.items():
        by_nodes.setdefault(launched.get(number, full_nodes), []).extend(steps[WARM_UP_STEPS:])
    timed = [(nodes, seconds) for nodes, seconds in by_nodes.items() if len(seconds) >= LEAST_STEPS]
    if not timed:
        raise InputError(
            f"{submission.run.path} has too few steps since it was last submitted. "
            f"A calibration needs {WARM_UP_STEPS + LEAST_STEPS} in one attempt."
        )
    return max(timed)
