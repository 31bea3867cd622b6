"""Works out which host, rank and Slurm task a log line is from or about, from the line and from other lines."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from staffel.spec.notation import expand_hosts, parse_indices

# These limits bound the time and memory for a log. Slurm's own lines name one node's tasks, or a few nodes.
MAX_NAMED, MAX_WRITERS = 1024, 1 << 17

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_HOST = r"[A-Za-z][\w.-]{0,80}"
# srun's --label, mpirun's --tag-output, pdsh's host (DeepSpeed), NeMo-Run's task, torchrun's --tee and torch's own
# rank prefix, in the order that they nest.
_PREFIX = re.compile(
    r"(?: {0,6}(?P<task>\d{1,6}):(?: |$))?"
    r"(?:\[\d{1,9},\d{1,7}\]<std(?:out|err)>:)?"
    r"(?:(?!python|mlx\d|rank|slurm|lib)(?P<host>[a-z][a-z_-]{0,40}\d[\w.-]{0,60}): )?"
    r"(?:[\w.-]{1,40}/\d{1,6} (?=\[))?"
    r"(?:\[default\d+\]:)?(?:\[rank\d{1,7}\]:(?=\[rank))?(?:\[rank(?P<rank>\d{1,7})\]: ?)?"
)
_NCCL = re.compile(rf"(?<![\w.-])({_HOST}):\d+:\d+ \[-?\d+\] ")
_NCCL_RANK = re.compile(r" rank (\d{1,7}) n[rR]anks (\d{1,7}) ")
_NCCL_ADDRESS = re.compile(r"(?:Using|OOB) (?:\[0\])?[\w.-]+:([\da-f.:]+)(?:%\w+)?<")
_RANK = re.compile(r"\[rank(\d{1,7})\]:")
_MEGATRON = re.compile(rf"Rank (\d{{1,7}}), node ({_HOST}), device")
_DAEMON = re.compile(rf"slurmstepd-({_HOST}): |:\d\d\S{{0,16}} ({_HOST}) kernel: ")
_SLURM_HOST = re.compile(rf"\*\*\* (?:JOB|STEP) \S+ (?:STEPD TERMINATED )?ON ({_HOST}) ")
_SRUN_TASKS = re.compile(r"srun: error: (?P<hosts>\S+): tasks? (?P<tasks>[\d,-]+): ")
_LAUNCHER = re.compile(r"distributed[./](?:elastic|run\b|launch)|Root Cause \(first|\[launch\.py:\d|\[default\d+\]:")


class Origin(NamedTuple):
    """The host, rank and task that wrote a line or that the line names, as far as they are known."""

    host: str | None = None
    rank: int | None = None
    task: int | None = None  # Slurm's task id, which is the rank unless each task is a launcher such as torchrun.


def put_bounded(table: dict[_Key, _Value], key: _Key, value: _Value) -> None:
    if len(table) < MAX_WRITERS or key in table:
        table[key] = value


def split_prefix(line: str, owner: Origin) -> tuple[Origin, str]:
    """Return a line's writer and its text without the launchers' prefixes. `owner` is the writer of the whole log."""
    match = _PREFIX.match(line)
    if not match or not match.end():
        return owner, line
    rank = int(match["rank"]) if match["rank"] else owner.rank
    task = int(match["task"]) if match["task"] else None
    return Origin(owner.host or match["host"], rank, task), line[match.end() :]


def with_stated_origin(text: str, origin: Origin) -> Origin:
    """Return the origin, completed by what the message states about its own writer."""
    if "Rank " in text and (match := _MEGATRON.search(text)):
        return Origin(origin.host or match[2], int(match[1]), origin.task)
    if origin.rank is None and (match := _RANK.search(text)):
        origin = origin._replace(rank=int(match[1]))
    if origin.host is None and (match := _NCCL.search(text) or _DAEMON.search(text)):
        origin = origin._replace(host=match[match.lastindex or 1])
    return origin


def named_origins(match: re.Match[str]) -> list[Origin]:
    """Return the origins in a match's groups `hosts`, `tasks` and `ranks`. A garbled or huge list gives none."""
    groups = match.groupdict()
    try:
        if any(_max_entries(groups.get(name) or "") > MAX_NAMED for name in ("hosts", "tasks", "ranks")):
            return []
        hosts = expand_hosts(groups.get("hosts") or "")
        tasks = parse_indices(groups["tasks"]) if groups.get("tasks") else []
        ranks = parse_indices(groups["ranks"]) if groups.get("ranks") else []
    except ValueError:
        return []
    if len(hosts) == 1 and tasks:
        return [Origin(hosts[0], task=task) for task in tasks]
    return [*map(Origin, hosts), *(Origin(task=task) for task in tasks), *(Origin(rank=rank) for rank in ranks)]


def _max_entries(text: str) -> int:
    """Return an upper bound on the length of a host or index list, without expanding it."""
    parts = re.findall(r"\[([^\[\]]*)\]", text) if text.strip("0123456789,- ") else [text]
    spans = [re.findall(r"(\d+)(?:-(\d+))?", part) for part in parts]
    sizes = [sum(abs(int(last or first) - int(first)) + 1 for first, last in ranges) for ranges in spans]
    return text.count(",") + (math.prod(sizes) if re.search(r"\][^,\[]*\[", text) else sum(sizes))


class JobLayout:
    """The job's hosts, and which ranks and tasks run on each, as far as the logs show."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._rank_hosts: dict[int, str] = {}
        self._task_hosts: dict[int, str] = {}
        self._address_hosts: dict[str, str] = {}
        self._communicator_hosts: dict[int, str] = {}
        self._communicator_size = 0
        self._has_launcher = False

    @property
    def hosts(self) -> set[str]:
        return set(self._names.values())

    @property
    def ranks(self) -> set[int]:
        return {*self._rank_hosts, *self._communicator_hosts, *(() if self._has_launcher else self._task_hosts)}

    def add(self, origin: Origin, *, is_slurm_name: bool = False) -> None:
        host, rank, task = origin
        if rank is not None and task is not None and rank != task:
            self._has_launcher = True
        if host is None:
            return
        # torchrun prints a host with its domain and NCCL without. Excluding a node needs Slurm's name for it.
        short = host.partition(".")[0]
        put_bounded(self._names, short, host if is_slurm_name else self._names.get(short, short))
        if rank is not None:
            put_bounded(self._rank_hosts, rank, short)
        if task is not None:
            put_bounded(self._task_hosts, task, short)

    def learn(self, text: str, origin: Origin) -> None:
        if " NCCL " in text:
            self._learn_from_nccl(text, origin)
        elif "srun: " in text and (match := _SRUN_TASKS.search(text)):
            for task in named_origins(match):
                self.add(task, is_slurm_name=True)
        elif "*** " in text and (match := _SLURM_HOST.search(text)):
            self.add(Origin(match[1]), is_slurm_name=True)
        elif ("distributed" in text or "launch" in text or "Root " in text) and _LAUNCHER.search(text):
            self._has_launcher = True

    def complete(self, origin: Origin) -> Origin:
        """Return the origin with its missing parts filled in, and with Slurm's name for its host."""
        host, rank, task = origin
        if not self._has_launcher:
            rank = task = task if rank is None else rank
        for table, key in ((self._rank_hosts, rank), (self._task_hosts, task), (self._communicator_hosts, rank)):
            if host is None and key is not None:
                host = table.get(key)
        return Origin(host and self._names.get(host.partition(".")[0], host), rank, task)

    def at_address(self, address: str) -> Origin:
        return self.complete(Origin(self._address_hosts.get(address)))

    def are_most(self, hosts: Iterable[str]) -> bool:
        count = len(set(hosts))
        return count > 1 and 2 * count > len(self._names)

    def _learn_from_nccl(self, text: str, origin: Origin) -> None:
        if not (writer := _NCCL.search(text)):
            return
        host = origin.host or writer[1]
        self.add(Origin(host, origin.rank, origin.task))
        if "<" in text and (match := _NCCL_ADDRESS.search(text)):
            put_bounded(self._address_hosts, match[1], host)
        # NCCL numbers ranks within a communicator, so only the first communicator of the largest size has global ranks.
        if "anks " in text and (match := _NCCL_RANK.search(text)):
            rank, size = int(match[1]), int(match[2])
            if size > self._communicator_size:
                self._communicator_size, self._communicator_hosts = size, {}
            if size == self._communicator_size:
                put_bounded(self._communicator_hosts, rank, self._communicator_hosts.get(rank, host))
