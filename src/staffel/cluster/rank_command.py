"""Splits the command that starts a job's ranks into its parts.

The job script holds it as one array of words, which people can read and which every frozen supervisor understands.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

_ENTRY_SUFFIX = "/staffel/cluster/entry.py"
_WRAPPER_SUFFIX = "/launch/rank.sh"


@dataclass(frozen=True)
class RankCommand:
    """The parts of the command, from the outermost to the innermost. Each part starts the next.

    All parts are empty if no job script has started the supervisor, as in tests.
    """

    srun: tuple[str, ...] = ()  # Empty without Slurm.
    entry: tuple[str, ...] = ()  # `python entry.py`, which sets the rank up on the host.
    container: tuple[str, ...] = ()  # `apptainer exec OPTIONS`. Empty without a container, as is `image`.
    image: tuple[str, ...] = ()
    wrapper: tuple[str, ...] = ()  # `bash rank.sh SUBMISSION`, which sets the rank up inside the container.
    profiler: tuple[str, ...] = ()  # `--on-ranks RANKS nsys ... --`, or empty.
    program: tuple[str, ...] = ()  # The workload's own command.

    @classmethod
    def parse(cls, command: Sequence[str]) -> "RankCommand":
        """Split the whole command from `job.sbatch.j2`, or the tail of it that `entry.py` is given."""
        words = tuple(command)
        if not words:
            return cls()
        wrapper = next(index for index, word in enumerate(words[1:]) if word.endswith(_WRAPPER_SUFFIX))
        container = next((index + 1 for index in range(wrapper) if words[index].endswith(_ENTRY_SUFFIX)), 0)
        entry = words.index("-B") - 1 if container else 0
        image = max(container, wrapper - 1)
        profiler = wrapper + (4 if words[wrapper + 2] == "--variables-on-stdin" else 3)
        program = words.index("--", profiler) + 1 if words[profiler] == "--on-ranks" else profiler
        starts = (0, entry, container, image, wrapper, profiler, program)
        return cls(*(words[start:end] for start, end in zip(starts, (*starts[1:], len(words)), strict=True)))

    def __bool__(self) -> bool:
        return bool(self.program)

    @property
    def words(self) -> list[str]:
        return [*self.srun, *self.entry, *self.container, *self.image, *self.wrapper, *self.profiler, *self.program]

    def on_nodes(self, nodes: Sequence[str], ranks_per_node: int) -> "RankCommand":
        """Return the command for these nodes, which may be fewer than the job script names."""
        counts = {"--nodes": len(nodes), "--ntasks": len(nodes) * ranks_per_node}
        names = (word.partition("=")[0] for word in self.srun)
        srun, *options = (
            f"{name}={counts[name]}" if name in counts else word for name, word in zip(names, self.srun, strict=True)
        )
        return replace(self, srun=(srun, f"--nodelist={','.join(nodes)}", *options))

    def for_module(self, module: str) -> "RankCommand":
        """Return a command that runs a module of Staffel once, in the ranks' own Python and container."""
        python = self.program[0]
        return replace(self, srun=(), profiler=(), program=(python, "-B", "-u", "-m", module))

    def with_image(self, image: str) -> "RankCommand":
        return replace(self, image=(image,))

    def with_runtime(self, runtime: str) -> "RankCommand":
        return replace(self, container=(runtime, *self.container[1:]))

    def without_bind(self, directory: str) -> "RankCommand":
        index = self.container.index(directory)
        return replace(self, container=self.container[: index - 1] + self.container[index + 1 :])


def single_process_variables(task: str) -> dict[str, str]:
    """Return the variables that `entry.py` and `rank.sh` need to start a `for_module` command."""
    return {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "STAFFEL_TASK": task}
