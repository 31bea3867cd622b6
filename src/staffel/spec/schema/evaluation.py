"""Declares the keys that make a run score its checkpoints."""

from dataclasses import dataclass

from staffel.spec.schema.keys import FREE, Duration, PathText, key


@dataclass
class Evaluation:
    SHORTHAND = "tasks"

    tasks: list[str] = key([], "Tasks or groups of lm-evaluation-harness, on which side jobs score checkpoints.", FREE)
    every_steps: int = key(0, "Multiples of this step are saved and scored. The last step always is.", FREE, least=0)
    task_dir: PathText | None = key(None, "A folder of your own tasks, as for `lm_eval --include_path`.", FREE)
    fewshot: int | None = key(None, "Solved examples in each prompt. Unset: each task's own number.", FREE, least=0)
    limit: int | None = key(None, "Use only so many examples of each task.", FREE, least=1)
    batch_size: int | None = key(None, "Unset: the largest that fits on a GPU, and 1 on a CPU.", FREE, least=1)
    chat_template: bool | None = key(
        None, "Whether prompts go through the chat template. Unset: yes, if the run trains only on chats.", FREE
    )
    backlog: int = key(4, "The most checkpoints that are kept from pruning while they wait for scores.", FREE, least=1)
    gpus: int | None = key(
        None, "The side job's GPUs. With 0, it is a CPU job. Unset: as many as the weights need.", FREE, least=0
    )
    time: Duration = key("04:00:00", "The side job's time limit, or the partition's if that is shorter.", FREE)
    sbatch: dict[str, str] = key({}, "Other sbatch options for the side job, such as `partition` or `mem`.", FREE)

    @property
    def interval_steps(self) -> int:
        """The steps between two evaluations, or 0 if there is at most the last."""
        return self.every_steps if self.tasks else 0

    def is_due(self, step: int, last_step: int) -> bool:
        """Whether this step's checkpoint is to be scored."""
        return bool(self.tasks) and (step == last_step or (self.every_steps > 0 and step % self.every_steps == 0))
