"""The keys that say where a run's metrics are copied to."""

from dataclasses import dataclass

from staffel.spec.schema.keys import FREE, PathText, key


@dataclass
class Wandb:
    SHORTHAND = "project"

    project: str | None = key(None, "The W&B project. Unset: jobs upload nothing.", FREE)
    entity: str | None = key(None, "The W&B team. Unset: that of the first upload, or the API key's default.", FREE)
    group: str | None = key(None, "The run's group in W&B.", FREE)
    tags: list[str] = key([], "The run's tags in W&B.", FREE)
    live: bool = key(
        False, "Upload steps before a checkpoint holds them. It needs a server that can rewind a run.", FREE
    )
    from_job: bool | None = key(
        None, "Whether jobs upload. Unset: yes, unless `site.nodes_have_internet` is false.", FREE
    )


@dataclass
class TensorBoard:
    SHORTHAND = "dir"

    dir: PathText | None = key(None, "TensorBoard's log directory. Each run gets a directory of its own in it.", FREE)
