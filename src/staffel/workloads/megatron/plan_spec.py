"""Loads a spec for a plan, which needs no data, account or image, and may suppose other GPUs than the site has."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from staffel.convert.init_from import inherited_keys
from staffel.data.tokenfile import TokenFile, find_prefixes
from staffel.errors import InputError, StaffelError
from staffel.models.training_rules import check_all_but_layout, check_layout
from staffel.plan.estimate.gpus import Gpu, catalogue, find_gpu, matching_gpus
from staffel.plan.search.validity import HYPOTHETICAL_SITE, layout_faults
from staffel.run import registry
from staffel.run.directory import Run
from staffel.spec.findings import Findings, closest_match, join_with_or
from staffel.spec.loading import layers
from staffel.spec.loading.derive import BUILTIN
from staffel.spec.loading.load import Origins, amend_spec, load_spec
from staffel.spec.schema.trainer import Spec
from staffel.spec.validation.partition_limits import time_limit

_SOME_STEPS, _MOST_NODE_GPUS = 1000, 8
# Nothing in a plan depends on these, so their faults are not its business.
_UNUSED = ("data.sets", "run_dir", "job.account", "container.image", "site.node.pinning")
_OWN_SHAPE = "The plan goes by the spec's own model keys, since its origin is not at hand."


def load(target: str, overrides: Sequence[str], gpu: Gpu | None, *, any_layout: bool = False) -> tuple[Spec, list[str]]:
    """A valid spec, and the warnings about its layout. `target` is a spec, or a run.

    With `any_layout`, all but the layout is valid.
    """
    findings = Findings(dry_run=True)
    spec, origins = _read(target, overrides, findings)
    if not {"train.steps", "train.tokens"} & set(origins.chosen) and not spec.train.steps:
        spec, warnings = load(target, [*overrides, f"train.steps={_SOME_STEPS}"], gpu, any_layout=any_layout)
        return spec, [*warnings, f"The run has no length, so the plan is for {_SOME_STEPS:,} steps."]
    if gpu:
        _suppose(spec, origins, gpu)
    for key in _UNUSED:
        findings.discard(key)
    spec.train.document_attention |= _has_examples(spec)
    # What a partition allows is no reason not to plan.
    check_all_but_layout(dataclasses.replace(spec, site=dataclasses.replace(spec.site, partitions={})), findings)
    if not any_layout or findings.errors or not layout_faults(spec):
        check_layout(spec, findings)
    if findings.errors and not spec.on_slurm and spec.job.nodes > 1:
        findings.errors.append("To plan for GPUs that are not here, name them with --gpu.")
    findings.refuse_if_errors()
    warnings = [each for each in findings.warnings if "parallel." in each or _OWN_SHAPE in each]
    if spec.train.epochs:
        warnings.append(f"Only `submit` measures an epoch, so the plan is for {spec.train.steps:,} steps.")
    return spec, warnings


def named_gpu(name: str) -> Gpu:
    if gpu := find_gpu(name):
        return gpu
    close = closest_match(name, catalogue())
    advice = f" Did you mean {close}?" if close else ""
    raise InputError(f"There is no GPU called {name}.{advice} The known ones: {', '.join(catalogue())}.")


def _read(target: str, overrides: Sequence[str], findings: Findings) -> tuple[Spec, Origins]:
    if not Run(Path(target)).exists() and (path := layers.find_spec(target)):
        return _read_file(path, overrides, findings)
    if not registry.runs_named(target):
        raise InputError(
            f"{target} is neither a spec file nor a run. Bundled specs: {join_with_or(layers.bundled_specs())}."
        )
    submission = registry.find_run(target).require_submission()
    stored = submission.spec()
    # Naming the site again brings in today's settings, with their calibration.
    overrides = [f"site.profile={stored.site.profile}", *overrides]
    return amend_spec(stored, Origins(**submission.read("origins")), overrides, findings)


def _read_file(path: Path, overrides: Sequence[str], findings: Findings) -> tuple[Spec, Origins]:
    """A spec that gives the whole shape itself needs no access to its gated or distant model."""
    try:
        return load_spec(path, overrides, findings, inherited_keys)
    except InputError as error:
        findings.errors.clear()
        alone = load_spec(path, overrides, findings)
        if findings.errors:
            raise
        findings.warn((), f"{_OWN_SHAPE} {error}")
        return alone


def _has_examples(spec: Spec) -> bool:
    """Whether a set that is at hand has tokenised examples, for which `submit` turns on document attention."""
    for data_set in spec.data.sets + spec.validation.sets:
        for path in (path for path in data_set.paths if path and not path.startswith(BUILTIN)):
            # A plan needs no data. `submit` refuses a set that mixes examples and text, so one file tells.
            with suppress(StaffelError, OSError):
                if TokenFile.open(find_prefixes(path, spec.data.root or "/")[0]).has_examples:
                    return True
    return False


def _suppose(spec: Spec, origins: Origins, gpu: Gpu) -> None:
    """Put the spec on nodes of this GPU. What the site says holds only for its own, unless the spec says it."""
    site, job, own = spec.site, spec.job, matching_gpus(spec.site.node.gpu_model)
    if not spec.on_gpus and "job.ranks_per_node" not in origins.chosen:
        job.ranks_per_node = gpu.node_gpus if job.nodes > 1 else min(spec.replica_ranks, _MOST_NODE_GPUS)
    is_the_sites = (gpu in own or not own) and job.ranks_per_node <= site.node.gpus
    site.node.gpu_model = gpu.name
    if is_the_sites and (spec.on_slurm or job.nodes == 1):
        return
    site.node = dataclasses.replace(site.node, gpus=job.ranks_per_node, cores=job.ranks_per_node, pinning=[])
    # The comparison is with jobs of the same length.
    job.time = time_limit(spec)
    site.name, site.scheduler, site.partitions = HYPOTHETICAL_SITE, "slurm", {}
    chosen = origins.chosen
    site.node.memory_gib = site.node.memory_gib if "site.node.memory_gib" in chosen else None
    site.network.gigabits = site.network.gigabits if "site.network.gigabits" in chosen else None
    site.usd_per_gpu_hour = site.usd_per_gpu_hour if "site.usd_per_gpu_hour" in chosen else None
    site.node_failure_kills_job &= "site.node_failure_kills_job" in chosen
    site.speed = site.speed if "site.speed" in chosen else 1
