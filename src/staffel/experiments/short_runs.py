"""Makes short runs: ordinary runs whose overrides shrink a spec, as `bench` and `check` use them."""

import itertools
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from staffel.convert.init_from import inherited_keys
from staffel.errors import InputError
from staffel.run import events
from staffel.run.directory import Submission
from staffel.spec.findings import Findings
from staffel.spec.loading.load import load_site, load_spec
from staffel.spec.notation import split_commas
from staffel.spec.schema.trainer import Spec
from staffel.submit.proposal import Listener, Proposal
from staffel.submit.start import prepare
from staffel.submit.transaction import write_without_job
from staffel.workloads.megatron.plugin_choice import PluginChoice

# A short run is one job at the full batch size. It is never restarted, keeps nothing for later, and notifies nobody.
THROWAWAY: dict[str, object] = {
    **dict.fromkeys(("job.spare_nodes", "job.successors", "job.retries", "checkpoint.keep_every"), 0),
    **dict.fromkeys(("spikes.rollback", "checkpoint.export"), "false"),
    **dict.fromkeys(("checkpoint.every", "checkpoint.archive", "checkpoint.after_export"), "null"),
    **dict.fromkeys(("train.batch_ramp.start", "train.batch_ramp.increment", "train.batch_ramp.tokens"), "null"),
    **dict.fromkeys(("job.min_nodes", "job.min_time", "job.sbatch.time-min", "notify.mail", "notify.command"), "null"),
    **{"evaluation.tasks": "[]", "evaluation.every_steps": 0, "evaluation.task_dir": "null"},
}


def load_or_refuse(path: Path, overrides: Sequence[str], *, dry_run: bool = False) -> Spec:
    findings = Findings(dry_run=dry_run)
    spec, _ = load_spec(path, overrides, findings, inherited_keys, find_plugins=PluginChoice())
    findings.refuse_if_errors()
    return spec


def new_directory(run_dir: str, kind: str) -> Path:
    """Return an unused path beside the real run: `RUN_DIR.KIND/TIME-PID`."""
    return Path(f"{run_dir}.{kind}/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")


def as_overrides(values: Mapping[str, object]) -> list[str]:
    """Return a `KEY=VALUE` for each value. A `$` in a name or a path is escaped, so that it is not expanded again."""
    return [f"{key}={value}".replace("$", "\\$") for key, value in values.items()]


def grid_overrides(axes: Sequence[str]) -> list[list[str]]:
    """Return the overrides of each combination of the values. An axis is written `KEY=A,B,...`."""
    choices: dict[str, list[str]] = {}
    for axis in axes:
        key, _, text = axis.partition("=")
        if not key or not (values := split_commas(text)):
            raise InputError(f"--grid {axis} names no values. Write it like train.micro_batch=1,2,4.")
        if key in choices:
            raise InputError(f"{key} is varied twice. Give all of its values at once.")
        choices[key] = [f"{key}={value}" for value in dict.fromkeys(values)]
    return list(map(list, itertools.product(*choices.values())))


def small_job_overrides(spec: Spec, nodes: int) -> list[str]:
    """Return the overrides that move a shrunken job out of a partition or QOS that is meant for large jobs."""
    partition, overrides = spec.site.partitions.get(spec.job.partition or ""), []
    if partition and (qos := partition.qos.get(spec.job.qos or "")) and qos.min_nodes > nodes:
        overrides.append("job.qos=null")
    # A partition without an upper limit is for large jobs.
    if partition and (partition.min_nodes > nodes or not partition.max_nodes):
        default = load_site(spec.site.profile, [], Findings(dry_run=True)).job.partition
        overrides.append(f"job.partition={default or spec.job.partition}")
    return overrides


def create_runs(proposals: Sequence[tuple[Proposal, dict[str, Any]]], listener: Listener) -> list[Submission]:
    """Write each run with its extra JSON files, ready for `start_job`. All slow preparation is done first."""
    for proposal, _ in proposals:
        prepare(proposal, listener)
    return [write_without_job(proposal, **files) for proposal, files in proposals]


def is_unstarted(submission: Submission) -> bool:
    return all(isinstance(event, events.Submitted) for event in submission.state().events)
