"""Finds the `Workload` that a spec's `workload.name` selects."""

from collections.abc import Callable

from staffel.errors import InputError
from staffel.run.directory import Submission
from staffel.workloads.contract import Workload

Factory = Callable[[Submission], Workload]


def _megatron(submission: Submission) -> Workload:
    # Imported late, so that only its own jobs load the trainer's half of the spec.
    from staffel.workloads.megatron.job import MegatronWorkload

    return MegatronWorkload(submission)


WORKLOADS: dict[str, Factory] = {"megatron": _megatron}


def register_workload(name: str, factory: Factory) -> None:
    if WORKLOADS.setdefault(name, factory) is not factory:
        raise InputError(f"Another workload is already registered as {name}.")


def workload_for(submission: Submission, name: str | None = None) -> Workload:
    """Return the submission's workload. `name` is needed only while the submission is not yet written."""
    name = submission.launch_spec().workload.name if name is None else name
    if name not in WORKLOADS:
        raise InputError(f"workload.name is {name!r}, and the known workloads are: {', '.join(sorted(WORKLOADS))}.")
    return WORKLOADS[name](submission)
