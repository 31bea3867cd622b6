"""A ladder's directory: a sweep of rungs, and `ladder.json`, which says what their target is."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from staffel.errors import InputError
from staffel.experiments.ladder.rungs import Rung, as_overrides
from staffel.run.files.json_files import known_fields, read_json
from staffel.run.loss_forecast import default_ladder_dir, premises_of
from staffel.spec.schema.trainer import Spec
from staffel.system import atomic

_FILE_NAME = "ladder.json"


@dataclass(frozen=True)
class LadderRecord:
    target_run_dir: str
    # These turn a rung's stored spec back into the target's. So a forecast needs no spec file, which may have changed.
    target_overrides: list[str]
    premises: dict[str, Any]

    @classmethod
    def of(cls, target: Spec, rungs: Sequence[Rung]) -> "LadderRecord":
        keys = dict.fromkeys(key for rung in rungs for key in rung.values)
        values: dict[str, Any] = {key: functools.reduce(getattr, key.split("."), target) for key in keys}
        # No forecast depends on these, and their commands may hold secrets.
        values = {key: value for key, value in values.items() if not key.endswith(("command", "after_export"))}
        if "optim.decay_steps" in values:
            values["optim.decay_steps"] = None
        return cls(target.run_dir, as_overrides(values), premises_of(target))

    @staticmethod
    def is_in(directory: Path) -> bool:
        return (directory / _FILE_NAME).is_file()

    @classmethod
    def read(cls, directory: Path) -> "LadderRecord":
        way_out = "Remove it. The `staffel ladder` command that made the ladder then writes it anew."
        return cls(**known_fields(cls, read_json(directory / _FILE_NAME, cls, way_out)))

    def write(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        atomic.write_json(directory / _FILE_NAME, dataclasses.asdict(self))

    @property
    def scaled_keys(self) -> set[str]:
        """The keys in which the rungs differ from the target."""
        return {override.partition("=")[0] for override in self.target_overrides}


def find_ladder(path: Path) -> Path:
    """Return the directory of the ladder at this path, or of the one beside the run at this path."""
    for directory in (path, default_ladder_dir(path.resolve())):
        if LadderRecord.is_in(directory):
            return directory.resolve()
    raise InputError(f"{path} is not a ladder's directory. `staffel ladder SPEC` makes one, and prints where.")
