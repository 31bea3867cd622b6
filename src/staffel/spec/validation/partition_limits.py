"""Checks a job against the limits of its partition and QOS, and finds the QOS and the time limit that it gets."""

from collections.abc import Mapping

from staffel.spec.findings import Findings, closest_match, join_with_or
from staffel.spec.notation import parse_seconds
from staffel.spec.schema.keys import Duration
from staffel.spec.schema.launch import LaunchSpec
from staffel.spec.schema.site import JobLimits, Partition


def qos_option(spec: LaunchSpec) -> str | None:
    """Return the value for sbatch's `--qos`, or None if the job can use the partition's default (first) QOS."""
    name = _chosen_qos(spec)
    return name if spec.job.qos or name in list(_partition(spec).qos)[1:] else None


def time_limit(spec: LaunchSpec) -> Duration | None:
    """Return `job.time`, or else the longest time that the partition and the QOS allow, if that is known."""
    partition = _partition(spec)
    qos = partition.qos.get(_chosen_qos(spec) or "", partition)
    return spec.job.time or min(filter(None, (partition.max_time, qos.max_time)), key=parse_seconds, default=None)


def check_limits(spec: LaunchSpec, findings: Findings) -> None:
    job, partitions, partition = spec.job, spec.site.partitions, _partition(spec)
    if job.partition not in partitions and (close := closest_match(job.partition or "", partitions, 0.8)):
        findings.warn("job.partition", f"the site's profile has no partition {job.partition}. Did you mean {close}?")
    if not time_limit(spec):
        text = "no time limit is known, so jobs get Slurm's default, which may be short. Set job.time."
        findings.warn("job.time", text)
    if job.partition not in partitions:
        return
    if not _fits(spec, partition):
        _check_in(spec, "partition", job.partition, partitions, findings)
    elif partition.qos and (job.qos is None or job.qos in partition.qos):
        # If no QOS accepts the job, report the limits of the one that allows the most nodes.
        largest = max(partition.qos, key=lambda name: partition.qos[name].max_nodes or spec.allocated_nodes)
        _check_in(spec, "QOS", _chosen_qos(spec) or largest, partition.qos, findings)


def _partition(spec: LaunchSpec) -> Partition:
    return spec.site.partitions.get(spec.job.partition or "") or Partition()


def _chosen_qos(spec: LaunchSpec) -> str | None:
    """Return `job.qos`, or else the partition's first QOS that takes the job."""
    return spec.job.qos or next((name for name, limits in _partition(spec).qos.items() if _fits(spec, limits)), None)


def _fits(spec: LaunchSpec, limits: JobLimits) -> bool:
    most = spec.allocated_nodes
    is_in_range = limits.min_nodes <= _fewest_nodes(spec) and most <= (limits.max_nodes or most)
    return is_in_range and not _is_too_long(spec, limits)


def _fewest_nodes(spec: LaunchSpec) -> int:
    return min(spec.job.min_nodes or spec.allocated_nodes, spec.allocated_nodes)


def _is_too_long(spec: LaunchSpec, limits: JobLimits) -> bool:
    return bool(spec.job.time and limits.max_time and parse_seconds(spec.job.time) > parse_seconds(limits.max_time))


def _check_in(spec: LaunchSpec, kind: str, name: str, choices: Mapping[str, JobLimits], findings: Findings) -> None:
    """Report each limit of the partition or QOS `name` that the job breaks, with the other `choices` that take it."""
    job, nodes, limits = spec.job, spec.allocated_nodes, choices[name]
    fitting = [f"job.{kind.lower()}={other}" for other in choices if _fits(spec, choices[other])]
    way_out = f", or {join_with_or(fitting)}." if fitting else "."
    size = f"job.nodes={job.nodes}" + (f" with job.spare_nodes={job.spare_nodes}" if job.spare_nodes else "")
    keys = ("job.nodes", "job.spare_nodes", "job.partition", "job.qos")
    if nodes > (limits.max_nodes or nodes):
        findings.error(keys, f"{size} is more than {kind} {name} allows. Use at most {limits.max_nodes}{way_out}")
    if nodes < limits.min_nodes:
        findings.error(keys, f"{size} is less than {kind} {name} takes. Use at least {limits.min_nodes}{way_out}")
    elif _fewest_nodes(spec) < limits.min_nodes:
        findings.error(
            ("job.min_nodes", "job.partition", "job.qos"),
            f"job.min_nodes={job.min_nodes} is less than {kind} {name} takes, and a job has only one {kind}. "
            f"Use at least {limits.min_nodes}{way_out}",
        )
    if _is_too_long(spec, limits):
        text = f"job.time={job.time} is more than {kind} {name} allows. Use at most {limits.max_time}{way_out}"
        findings.error(("job.time", "job.partition", "job.qos"), text)
