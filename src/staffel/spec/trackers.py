"""The keys that say where a run's metrics are copied to."""

from dataclasses import dataclass

from staffel.spec.kinds import PathText, key


@dataclass
class Wandb:
    SHORTHAND = "project"

    project: str | None = key(None, "The W&B project. Unset: nothing is uploaded.")
    entity: str | None = key(None, "The W&B team. Unset: the API key's default.")


@dataclass
class TensorBoard:
    SHORTHAND = "dir"

    dir: PathText | None = key(None, "Where TensorBoard's files go.")
