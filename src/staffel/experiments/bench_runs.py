"""Turns a spec's variants into short runs, which save nothing and tell nobody."""

import dataclasses
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from staffel.cluster.scheduler.interface import scheduler_for
from staffel.convert.init_from import inherited_keys
from staffel.errors import InputError
from staffel.experiments.bench_results import Figures, Listing, Variant
from staffel.experiments.bench_variants import Sweep, variants
from staffel.experiments.check_run import queue_overrides
from staffel.models.training_rules import validate
from staffel.plan.estimate.hardware import find_machine
from staffel.plan.forecast import Plan, plan_on
from staffel.run.directory import Bench
from staffel.spec.findings import Findings
from staffel.spec.loading.load import load_spec
from staffel.spec.notation import format_seconds, parse_seconds
from staffel.spec.schema.trainer import Spec
from staffel.spec.validation.partition_limits import time_limit
from staffel.submit.checks.file_systems import plan_staging, stage_directory
from staffel.submit.existing_run.continuation import Consent
from staffel.submit.proposal import Proposal, propose
from staffel.submit.transaction import submit_unqueued
from staffel.workloads.megatron.data import token_files
from staffel.workloads.megatron.data.held_out import Split
from staffel.workloads.megatron.memory_fit import plan_for

# For the checks, the imports and the compiler.
_START_SECONDS = 600
# A job has time for steps that take this many times as long as the plan says, or a minute each where it has none.
_SLACK, _UNPLANNED_STEP_SECONDS = 3, 60
# Where overrides are said to come from. A row's reason goes without it, since most of them are the bench's own.
_PLACE = "command line"
_BRIEF = {
    "validation.every_steps": 0,
    "checkpoint.every_steps": 0,
    "checkpoint.keep_every": 0,
    "checkpoint.every": "null",
    "checkpoint.archive": "null",
    "checkpoint.export": "false",
    "checkpoint.after_export": "null",
    **{f"train.batch_ramp.{name}": "null" for name in ("start", "increment", "tokens")},
    "job.spare_nodes": 0,
    "job.successors": 0,
    "job.retries": 0,
    "job.sbatch.time-min": "null",
    "spikes.rollback": "false",
    "notify.mail": "null",
    "notify.command": "null",
    "wandb.project": "null",
}
_FIXED = (*_BRIEF, "name", "run_dir", "train.steps", "train.tokens", "train.epochs", "data.stage", "data.stage_dir")


@dataclass(frozen=True)
class Draft:
    """A bench of which nothing is written or queued yet."""

    bench: Bench
    listing: Listing
    proposals: dict[int, Proposal]  # By their variants' numbers.

    def freeze(self, workshop: Path) -> None:
        for number, proposal in self.proposals.items():
            submit_unqueued(proposal, workshop, bench={"variant": number})
        self.listing.store(self.bench)


def draft_bench(
    path: Path, overrides: Sequence[str], sweep: Sweep, consent: Consent, workshop: Path, *, dry_run: bool
) -> Draft:
    """Raises InputError only if no variant can run."""
    if fixed := [key for axis in sweep.grid if (key := axis.partition("=")[0]) in _FIXED]:
        raise InputError(f"A bench sets {fixed[0]} itself. Leave it out of --grid.")
    spec = _load(path, overrides, dry_run)
    bench = Bench(Path(f"{os.path.realpath(spec.run_dir)}.benches/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"))
    shortener = _Shortener(path, overrides, spec, sweep, bench, _staging(spec, workshop))
    found, proposals = [], {}
    for number, settings in enumerate(variants(spec, sweep), 1):
        variant = Variant(number, settings)
        try:
            own, all_overrides = shortener.shorten(variant, dry_run)
            variant = Variant(number, settings, own.ranks, own.train.global_batch, _predict(own))
            proposal = propose(str(path), all_overrides, consent, workshop, dry_run=dry_run, is_trial=True)
            if not dry_run:
                scheduler_for(own).check_script(proposal.script)
            proposals[number] = proposal
        except InputError as error:
            variant = dataclasses.replace(variant, refusal=str(error).replace(f"{_PLACE}: ", ""))
        found.append(variant)
    if not proposals:
        raise InputError("\n".join(["No variant can run.", *dict.fromkeys(str(each.refusal) for each in found)]))
    return Draft(bench, Listing(spec.name, spec.on_gpus, sweep.is_weak, found), proposals)


@dataclass(frozen=True)
class _Shortener:
    path: Path
    overrides: Sequence[str]
    spec: Spec
    sweep: Sweep
    bench: Bench
    staging: list[str]

    def shorten(self, variant: Variant, dry_run: bool) -> tuple[Spec, list[str]]:
        """The variant's valid spec, and the overrides that give it. The command line beats the defaults here."""
        chosen = [*self.overrides, *variant.settings]
        sized = _load(self.path, chosen, dry_run)
        fixed = [
            *(f"{key}={value}" for key, value in _BRIEF.items()),
            *self.staging,
            _verbatim("name", f"{self.spec.name}-bench-{variant.number}"),
            _verbatim("run_dir", self.bench.run(variant.number).path),
            f"train.steps={self.sweep.steps}",
            f"optim.decay_steps={self._decay_steps(sized)}",
            *([f"train.global_batch={self._weak_batch(sized)}"] if self.sweep.is_weak else []),
        ]
        defaults = ["profile.tool=null"]
        defaults += queue_overrides(sized, sized.job.nodes) if sized.job.nodes < self.spec.job.nodes else []
        spec = _load(self.path, [*defaults, *chosen, *fixed], dry_run)
        # The time limit comes from the plan, which needs a valid layout. The partition judges the job afterwards.
        unlimited = dataclasses.replace(spec, site=dataclasses.replace(spec.site, partitions={}))
        validate(unlimited, findings := Findings(dry_run=True, default_place=_PLACE))
        findings.refuse_if_errors()
        return spec, [*defaults, f"job.time={_time_limit(spec)}", *chosen, *fixed]

    def _decay_steps(self, sized: Spec) -> int:
        """Return the end of the real run's decay, or a later step if the bench would go on at a rate of 0."""
        end = sized.optim.decay_steps or sized.train.steps
        return end if sized.optim.min_lr else max(end, self.sweep.steps)

    def _weak_batch(self, sized: Spec) -> int:
        samples, rest = divmod(sized.train.global_batch * sized.ranks, self.spec.ranks)
        if rest:
            raise InputError(
                f"The spec's {sized.train.global_batch} samples on {self.spec.ranks} ranks make no whole batch "
                f"on {sized.ranks}. Choose another size."
            )
        return samples


def _load(path: Path, overrides: Sequence[str], dry_run: bool) -> Spec:
    spec, _ = load_spec(path, overrides, findings := Findings(dry_run=dry_run), inherited_keys)
    findings.refuse_if_errors()
    return spec


def _verbatim(key: str, text: object) -> str:
    return f"{key}={text}".replace("$", "\\$")


def _staging(spec: Spec, workshop: Path) -> list[str]:
    """Only what the nodes cannot see is worth a copy. It goes where the real run will find it."""
    sets = (
        token_files.survey(spec, Findings(dry_run=True), workshop, {}, Split(spec)) if spec.data.stage != "none" else []
    )
    staging = plan_staging(spec, [shard.file for each in sets for shard in each.shards])
    if staging and any(file.is_hidden for file in staging.files):
        return ["data.stage=scratch", _verbatim("data.stage_dir", stage_directory(spec))]
    return ["data.stage=none"]


def _plan(spec: Spec) -> Plan | None:
    if spec.on_gpus:
        return plan_for(spec)
    return plan_on(spec, machine) if (machine := find_machine(spec)) else None


def _predict(spec: Spec) -> Figures:
    """On a CPU, only the speed can be held against a measurement."""
    if not (plan := _plan(spec)):
        return Figures()
    if not spec.on_gpus:
        return Figures(plan.step.seconds, plan.tokens_per_second)
    joules = plan.machine.gpu.watts * spec.ranks / plan.tokens_per_second
    return Figures(plan.step.seconds, plan.tokens_per_second, plan.mfu, plan.peak_gib, joules)


def _time_limit(spec: Spec) -> str:
    step_seconds = _SLACK * plan.step.seconds if (plan := _plan(spec)) else _UNPLANNED_STEP_SECONDS
    seconds = 60 * math.ceil((_START_SECONDS + spec.train.steps * step_seconds) / 60)
    longest = time_limit(dataclasses.replace(spec, job=dataclasses.replace(spec.job, time=None)))
    return format_seconds(min(seconds, parse_seconds(longest) if longest else seconds))
