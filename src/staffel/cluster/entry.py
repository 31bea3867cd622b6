"""Where each rank starts, on the host: `python entry.py COMMAND...`. It sets the rank up, and becomes the command."""

import os
import re
import signal
import sys
import tempfile
from pathlib import Path

# What a container gets besides the variables that the job script names.
_OF_THE_TASK = re.compile(
    r"(STAFFEL|SLURM|SLURMD|SLINGSHOT|MASTER)_\w*|(LOCAL_)?RANK|WORLD_SIZE|TMPDIR|(CUDA|ROCR|HIP)_VISIBLE_DEVICES",
    re.ASCII,
)


def enter(command: list[str]) -> None:
    if "RANK" not in os.environ:
        _take_place()
    _allow_open_files()
    if "STAFFEL_DERIVE_PINNING" in os.environ:
        _pin()
    if "STAFFEL_CONTAINER_GETS" in os.environ:
        from staffel.cluster.container.runtime import find_runtime, runtime_variables

        _hand_in_variables()
        os.environ.update(runtime_variables())
        command[0] = find_runtime(command[0]) or command[0]
    if "STAFFEL_IMAGE" in os.environ:
        _use_own_disk(command)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"{command[0]}: command not found ({error.strerror})")


def _take_place() -> None:
    """Slurm numbers its tasks in its own order of the nodes. The ranks follow the supervisor's."""
    nodes, local_rank = os.environ.pop("STAFFEL_NODES").split(","), int(os.environ["SLURM_LOCALID"])
    rank = nodes.index(os.environ["SLURMD_NODENAME"]) * int(os.environ["STAFFEL_RANKS_A_NODE"]) + local_rank
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank))
    with Path(str(rank).join(os.environ["STAFFEL_LOG"].rsplit("*", 1))).open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)


def _allow_open_files() -> None:
    """Rank 0's TCPStore drops the ranks that it has no descriptor for, and they see only a reset connection."""
    from staffel.cluster.open_files import raise_open_file_limit, require_sockets
    from staffel.errors import InputError

    raise_open_file_limit()
    if os.environ["RANK"] != "0" or "STAFFEL_BEACONS" not in os.environ:
        return
    try:
        require_sockets(int(os.environ["WORLD_SIZE"]), "rank 0", "rank")
    except InputError as error:
        from staffel.run.heartbeat import Beacon, Post

        Beacon(Post(Path(os.environ["STAFFEL_BEACONS"]), 0)).fail(error.cause, error.retry, str(error))
        sys.exit(str(error))


def _pin() -> None:
    """Memory follows the cores, since Linux takes it from the domain that first touches it."""
    from staffel.cluster.sites.affinity import derive_shares
    from staffel.cluster.sites.topology import read_topology

    ranks, on_gpus = int(os.environ["STAFFEL_RANKS_A_NODE"]), "STAFFEL_GPUS" in os.environ
    shares = derive_shares(read_topology(os.sched_getaffinity(0)), ranks, on_gpus=on_gpus)
    os.sched_setaffinity(0, cores := shares[int(os.environ["LOCAL_RANK"])].cores)
    os.environ.update(STAFFEL_CORES=",".join(map(str, cores)), STAFFEL_NICS=",".join(it.nic or "" for it in shares))


def _use_own_disk(command: list[str]) -> None:
    """A node whose disk did not take the copies reads the shared ones."""
    from staffel.storage.staging import image_name

    directory, image = os.environ["STAFFEL_NODE_COPIES"], os.environ["STAFFEL_IMAGE"]
    if os.access(own := f"{directory}/{image_name(image)}", os.R_OK):
        command[command.index("bash") - 1] = own
    elif not os.access(directory, os.R_OK):
        del command[command.index(directory) - 1 : command.index(directory) + 1]


def _hand_in_variables() -> None:
    """Through standard input, to `rank.sh`. Apptainer's own ways split a value at commas, or give it to a shell."""
    names = {*os.environ["STAFFEL_CONTAINER_GETS"].split(), *filter(_OF_THE_TASK.fullmatch, os.environ)}
    entries = [f"{name}={os.environ[name]}" if name in os.environ else name for name in sorted(names)]
    with tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
        file.write(b"".join(os.fsencode(entry) + b"\0" for entry in entries))
        file.seek(0)
        os.dup2(file.fileno(), 0)


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[2])
    enter(sys.argv[1:])
