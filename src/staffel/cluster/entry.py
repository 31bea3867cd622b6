"""Sets a rank up on the host, and then executes its command: `python entry.py COMMAND...`.

Every rank runs this at every start, so a module is imported only by the step that needs it.
"""

import os
import re
import signal
import sys
import tempfile
from pathlib import Path

# A container gets these variables, besides those that the job script names.
_TASK_VARIABLES = re.compile(
    r"(STAFFEL|SLURM|SLURMD|SLINGSHOT|MASTER)_\w*|(LOCAL_)?RANK|WORLD_SIZE|TMPDIR|(CUDA|ROCR|HIP)_VISIBLE_DEVICES",
    re.ASCII,
)


def enter(command: list[str]) -> None:
    """Prepare this process as the variables of the job script ask, and replace it with `command`."""
    if "RANK" not in os.environ:
        _assign_rank()
    _allow_open_files()
    if "STAFFEL_DERIVE_PINNING" in os.environ:
        _pin_to_cores()
    if "STAFFEL_CONTAINER_GETS" in os.environ:
        command = _prepare_container(command)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"{command[0]}: command not found ({error.strerror})")


def _assign_rank() -> None:
    """Number the rank by the supervisor's order of the nodes, not by Slurm's, and redirect its output to its log."""
    nodes, local_rank = os.environ.pop("STAFFEL_NODES").split(","), int(os.environ["SLURM_LOCALID"])
    rank = nodes.index(os.environ["SLURMD_NODENAME"]) * int(os.environ["STAFFEL_RANKS_A_NODE"]) + local_rank
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank))
    with Path(str(rank).join(os.environ["STAFFEL_LOG"].rsplit("*", 1))).open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)


def _allow_open_files() -> None:
    """Raise the limit on open files. Rank 0's TCPStore silently drops the ranks that it has no descriptor for."""
    from staffel.cluster.open_files import raise_open_file_limit, require_sockets
    from staffel.errors import InputError

    raise_open_file_limit()
    if os.environ["RANK"] != "0" or "STAFFEL_BEACONS" not in os.environ:
        return
    try:
        require_sockets(int(os.environ["WORLD_SIZE"]), "rank 0", "rank")
    except InputError as error:
        from staffel.run.heartbeat import Heartbeat, HeartbeatFiles

        Heartbeat(HeartbeatFiles(Path(os.environ["STAFFEL_BEACONS"]), 0)).fail(error.cause, error.retry, str(error))
        sys.exit(str(error))


def _pin_to_cores() -> None:
    """Bind the rank to the cores near its GPU. Linux's first-touch policy then puts its memory there too."""
    from staffel.cluster.sites.affinity import derive_affinities
    from staffel.cluster.sites.topology import read_topology

    ranks, on_gpus = int(os.environ["STAFFEL_RANKS_A_NODE"]), "STAFFEL_GPUS" in os.environ
    affinities = derive_affinities(read_topology(os.sched_getaffinity(0)), ranks, on_gpus=on_gpus)
    cores, nics = affinities[int(os.environ["LOCAL_RANK"])].cores, [affinity.nic or "" for affinity in affinities]
    os.sched_setaffinity(0, cores)
    os.environ.update(STAFFEL_CORES=",".join(map(str, cores)), STAFFEL_NICS=",".join(nics))


def _prepare_container(words: list[str]) -> list[str]:
    """Return the command with this node's container runtime, and with the node's copy of the image, if any."""
    from staffel.cluster.container.runtime import find_runtime, runtime_variables
    from staffel.cluster.rank_command import RankCommand

    _pass_variables_on_stdin()
    os.environ.update(runtime_variables())
    command = RankCommand.parse(words)
    command = command.with_runtime(find_runtime(command.container[0]) or command.container[0])
    if "STAFFEL_IMAGE" in os.environ:
        from staffel.storage.staging import copy_name

        directory = os.environ["STAFFEL_NODE_COPIES"]
        own_image = f"{directory}/{copy_name(os.environ['STAFFEL_IMAGE'])}"
        if os.access(own_image, os.R_OK):
            command = command.with_image(own_image)
        elif not os.access(directory, os.R_OK):
            # Staging to this node's disk failed, so the ranks read from the shared file system.
            command = command.without_bind(directory)
    return command.words


def _pass_variables_on_stdin() -> None:
    """Pass the container's variables to `rank.sh` on stdin, since Apptainer would split or evaluate values."""
    names = {*os.environ["STAFFEL_CONTAINER_GETS"].split(), *filter(_TASK_VARIABLES.fullmatch, os.environ)}
    entries = [f"{name}={os.environ[name]}" if name in os.environ else name for name in sorted(names)]
    with tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
        file.write(b"".join(os.fsencode(entry) + b"\0" for entry in entries))
        file.seek(0)
        os.dup2(file.fileno(), 0)


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[2])
    enter(sys.argv[1:])
