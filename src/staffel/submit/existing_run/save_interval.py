"""Keeps an existing run's interval of saves from following a change of Staffel's default."""

from staffel.run.directory import Submission
from staffel.spec.loading.load import Origins
from staffel.spec.schema.launch import LaunchSpec


def keep_save_interval(spec: LaunchSpec, origins: Origins, last: Submission | None) -> None:
    """Keep the number of steps between saves that an older run got by default, while its spec still names none."""
    named = {*origins.chosen, *origins.from_site}
    if "checkpoint.every_steps" in named or not last or not last.has("origins"):
        return
    earlier, every_steps = Origins(**last.read("origins")), last.launch_spec().checkpoint.every_steps
    if every_steps and "checkpoint.every_steps" not in {*earlier.chosen, *earlier.from_site}:
        spec.checkpoint.every_steps = every_steps
        spec.checkpoint.every = spec.checkpoint.every if "checkpoint.every" in named else None
