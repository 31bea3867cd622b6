"""A job against the limits of its partition, and of that partition's QOS."""

from collections.abc import Mapping

from staffel.spec.findings import Findings, closest_match, join_with_or
from staffel.spec.notation import parse_seconds
from staffel.spec.schema.keys import Duration
from staffel.spec.schema.site import JobLimits, Partition
from staffel.spec.schema.trainer import Spec


def qos_to_name(spec: Spec) -> str | None:
    """The spec's, or else the first that takes the job, unless that is the default."""
    names = list(_partition(spec).qos)
    return spec.job.qos or (name if (name := _qos(spec)) in names[1:] else None)


def time_limit(spec: Spec) -> Duration | None:
    """The spec's, or else the longest that the job may have."""
    partition = _partition(spec)
    times = [each.max_time for each in (partition, partition.qos.get(_qos(spec) or "")) if each and each.max_time]
    return spec.job.time or min(times, key=parse_seconds, default=None)


def check_limits(spec: Spec, findings: Findings) -> None:
    job, partitions = spec.job, spec.site.partitions
    if job.partition not in partitions and (close := closest_match(job.partition or "", partitions, 0.8)):
        findings.warn("job.partition", f"the site's profile has no partition {job.partition}. Did you mean {close}?")
    if not time_limit(spec):
        findings.warn(
            "job.time", "no time limit is known, so jobs get Slurm's default, which may be short. Set job.time."
        )
    if job.partition not in partitions:
        return
    partition = partitions[job.partition]
    others: Mapping[str, JobLimits] = {f"job.partition={name}": each for name, each in partitions.items()}
    if not _fits(spec, partition):
        _report(spec, partition, f"partition {job.partition}", others, findings)
    elif partition.qos and (job.qos is None or job.qos in partition.qos):
        # Where none takes the job, the one that takes the most nodes is the nearest.
        name = _qos(spec) or max(partition.qos, key=lambda name: partition.qos[name].max_nodes or spec.allocated_nodes)
        others = {f"job.qos={name}": each for name, each in partition.qos.items()}
        _report(spec, partition.qos[name], f"QOS {name}", others, findings)


def _partition(spec: Spec) -> Partition:
    return spec.site.partitions.get(spec.job.partition or "") or Partition()


def _qos(spec: Spec) -> str | None:
    return spec.job.qos or next((name for name, each in _partition(spec).qos.items() if _fits(spec, each)), None)


def _fits(spec: Spec, limits: JobLimits) -> bool:
    nodes = spec.allocated_nodes
    return limits.min_nodes <= nodes <= (limits.max_nodes or nodes) and not _is_too_long(spec, limits)


def _is_too_long(spec: Spec, limits: JobLimits) -> bool:
    return bool(spec.job.time and limits.max_time and parse_seconds(spec.job.time) > parse_seconds(limits.max_time))


def _report(spec: Spec, limits: JobLimits, whose: str, others: Mapping[str, JobLimits], findings: Findings) -> None:
    job, nodes = spec.job, spec.allocated_nodes
    fitting = [setting for setting, each in others.items() if _fits(spec, each)]
    way_out = f", or {join_with_or(fitting)}." if fitting else "."
    size = f"job.nodes={job.nodes}" + (f" with job.spare_nodes={job.spare_nodes}" if job.spare_nodes else "")
    keys = ("job.nodes", "job.spare_nodes", "job.partition", "job.qos")
    if nodes > (limits.max_nodes or nodes):
        findings.error(keys, f"{size} is more than {whose} allows. Use at most {limits.max_nodes}{way_out}")
    if nodes < limits.min_nodes:
        findings.error(keys, f"{size} is less than {whose} takes. Use at least {limits.min_nodes}{way_out}")
    if _is_too_long(spec, limits):
        findings.error(
            ("job.time", *keys[2:]),
            f"job.time={job.time} is more than {whose} allows. Use at most {limits.max_time}{way_out}",
        )
