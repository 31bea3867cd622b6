"""Keeps the submitting shell's job and rank variables out of the new job."""

import re
from collections.abc import Mapping, MutableMapping, Sequence

from staffel.system.permissions import UMASK_VARIABLE

# An enclosing job's variables would steer the new job's srun, and SBATCH_* overrides the script's #SBATCH lines.
_LEAKS = re.compile(
    r"(_?SLURM|SLURMD|SBATCH|SALLOC|SRUN|SQUEUE|SINFO|SCANCEL)_.*"
    r"|(PMI|PMIX|OMPI_COMM_WORLD|TORCHELASTIC|MASTER|STAFFEL)_.*"
    r"|(APPTAINER|SINGULARITY)ENV_.*"
    r"|(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)"
)
_NEEDED_TO_REACH_SLURM = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"}
# A job inherits the submit's umask, and so also needs the variable that records the user's own umask.
_KEPT = {*_NEEDED_TO_REACH_SLURM, UMASK_VARIABLE}
_THIS_MACHINES_GPUS = {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"}
_COUNTED_OVER_ALL_NODES = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_TASKS_PER_NODE", "SLURM_JOB_CPUS_PER_NODE")


def without_job_variables(environment: Mapping[str, str], *, for_slurm: bool) -> dict[str, str]:
    """Return the environment without another job's variables. A Slurm job does not get this machine's GPUs either."""
    return {
        name: value
        for name, value in environment.items()
        if name in _KEPT or not (_LEAKS.fullmatch(name) or (for_slurm and name in _THIS_MACHINES_GPUS))
    }


def describe_nodes(environment: MutableMapping[str, str], nodes: Sequence[str]) -> None:
    """Correct Slurm's variables for a job that has shrunk to these nodes, as scontrol's resize script would."""
    environment.update(dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), ",".join(nodes)))
    environment.update(dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NNODES"), str(len(nodes))))
    for name in _COUNTED_OVER_ALL_NODES:
        environment.pop(name, None)


def dropped_defaults(environment: Mapping[str, str]) -> list[str]:
    """Return the SBATCH_* variables in the environment as NAME=VALUE. The new job does not get them."""
    return [f"{name}={value}" for name, value in sorted(environment.items()) if name.startswith("SBATCH_")]
