"""Finds the runs that `RUN_OR_DIR` on a command line means."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from staffel.errors import InputError
from staffel.run.directory import Run
from staffel.run.registry import find_run, purge_error, runs_named
from staffel.run.sweep import Sweep

# How far below a folder runs are looked for. A folder of sweeps needs two levels.
_DEPTH = 2


def find_runs(texts: Iterable[str]) -> tuple[list[Run], list[str]]:
    """Return the runs of these names, run directories, sweeps and folders, each once, and the sweeps' keys."""
    runs: list[Run] = []
    swept_keys: list[str] = []
    for found in (found for text in texts for found in _meant_by(text)):
        if isinstance(found, Sweep):
            runs += map(found.run, found.members)
            swept_keys += found.swept_keys
        else:
            runs.append(found)
    return list(dict.fromkeys(runs)), list(dict.fromkeys(swept_keys))


def _meant_by(text: str) -> list[Run | Sweep]:
    path = Path(text)
    if not Run(path).exists() and (sweep := Sweep.find(text)):
        return [sweep]
    if path.is_dir() and not Run(path).exists() and not purge_error(Run(path)):
        if found := list(_below(path, _DEPTH)):
            return found
        if not runs_named(text):
            raise InputError(f"{text} is not a run directory, and holds no runs. `staffel status` lists your runs.")
    return [find_run(text)]


def _below(folder: Path, depth: int) -> Iterator[Run | Sweep]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or not path.is_dir() or not os.access(path, os.R_OK | os.X_OK):
            continue
        if Run(path).exists():
            yield Run(path.resolve())
        elif Sweep.is_at(path):
            yield Sweep.open(path)
        elif depth > 1:
            yield from _below(path, depth - 1)
