"""Declares the keys that say where a run's metrics are copied to."""

from dataclasses import dataclass

from staffel.spec.schema.keys import FREE, PathText, key


@dataclass
class Wandb:
    SHORTHAND = "project"

    project: str | None = key(None, "The W&B project that gets the metrics. Unset: jobs upload nothing.", FREE)
    entity: str | None = key(
        None, "The W&B team. Unset: the team of the run's first upload, or else the API key's default.", FREE
    )
    group: str | None = key(None, "The run's group in W&B.", FREE)
    tags: list[str] = key([], "The run's tags in W&B.", FREE)
    live: bool = key(
        False, "Whether to upload steps before a checkpoint holds them. The server must be able to rewind a run.", FREE
    )
    from_job: bool | None = key(
        None, "Whether the jobs themselves upload. Unset: yes, unless `site.nodes_have_internet` is false.", FREE
    )


@dataclass
class TensorBoard:
    SHORTHAND = "dir"

    dir: PathText | None = key(None, "TensorBoard's log directory. Each run gets a directory of its own in it.", FREE)
