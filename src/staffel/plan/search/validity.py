"""Asks `submit`'s own checks about a layout or a job's size, so that the plan advises nothing that is then refused."""

import dataclasses
import importlib.util

from staffel.models.training_rules import check_layout
from staffel.spec.findings import Findings
from staffel.spec.schema.trainer import Spec
from staffel.spec.validation.job_rules import check_size

# The name of the site where `--gpu` names GPUs that the real site does not have.
HYPOTHETICAL_SITE = "a supposed cluster"


def layout_faults(spec: Spec) -> list[str]:
    """Return why `submit` would refuse the spec's layout."""
    check_layout(spec, findings := Findings())
    return [error.removeprefix(": ") for error in findings.errors]


def size_faults(spec: Spec) -> list[str]:
    """Return why `submit` would refuse a job of the spec's size."""
    check_size(spec, findings := Findings())
    return [error.removeprefix(": ") for error in findings.errors]


def with_job(spec: Spec, **keys: object) -> Spec:
    """Return a copy of the spec with these keys of `job` changed."""
    return dataclasses.replace(spec, job=dataclasses.replace(spec.job, **keys))  # type: ignore[arg-type]


def with_kernels(spec: Spec, kernels: str) -> Spec:
    """Return a copy of the spec with this value of `train.kernels`."""
    return dataclasses.replace(spec, train=dataclasses.replace(spec.train, kernels=kernels))  # type: ignore[arg-type]


def in_accepting_partition(sized: Spec, own: Spec) -> Spec | None:
    """Return a job of another size than `own` in a partition that takes it, or None if the site takes no such job."""
    # A time limit that is too long at the spec's own size is no matter of the size.
    known = {fault for fault in size_faults(own) if fault.startswith("job.time=")}
    # Only a job that has outgrown its partition moves, since the partitions for small jobs are for short tests.
    others = sized.site.partitions if sized.job.nodes > own.job.nodes else ()
    options = (sized, *(with_job(sized, partition=name) for name in others))
    return next((option for option in options if known.issuperset(size_faults(option))), None)


def lacks_transformer_engine(spec: Spec) -> bool:
    """Return whether `train.kernels=auto` is known to give the torch kernels, since the ranks run this very Python."""
    site = spec.site
    is_elsewhere = spec.container.image or spec.job.python or site.needs_image or site.name == HYPOTHETICAL_SITE
    may_lack = spec.on_gpus and spec.train.kernels == "auto" and not is_elsewhere
    return may_lack and not importlib.util.find_spec("transformer_engine")
