"""Remembers where this person's runs are, so that a name is enough to find one."""

import os
from contextlib import suppress
from pathlib import Path

from staffel.errors import InputError
from staffel.run.directory import Run
from staffel.run.journal import Journal
from staffel.system import permissions


def remember(name: str, run: Run, archive: Path | None = None) -> None:
    entry = {"name": name, "run_dir": str(run.path)} | ({"archive": str(archive)} if archive else {})
    entry |= {"id": identity.run_id} if (identity := run.identity()) else {}
    # With a read-only home, the run is still found by its path.
    with suppress(OSError), permissions.outside_the_run():
        if entry not in _journal().read():
            _journal().path.parent.mkdir(parents=True, exist_ok=True)
            _journal().append(entry)


def known_runs(name: str | None = None) -> list[Run]:
    paths = [entry["run_dir"] for entry in _journal().read() if name in (None, entry["name"])]
    paths += [str(path.resolve()) for path in sorted(Path().glob("runs/*"))] if name is None else []
    return [run for run in (Run(Path(path)) for path in dict.fromkeys(paths)) if _may_exist(run)]


def places_of(run_id: str) -> list[str]:
    """Return the directories in which this person has submitted a run with this id."""
    # A job's user may have no home.
    with suppress(OSError, RuntimeError):
        return [entry["run_dir"] for entry in _journal().read() if entry.get("id") == run_id]
    return []


def remains(name: str | None = None) -> list[Run]:
    """The remembered runs that have lost their `run.json`, and still have their events."""
    paths = dict.fromkeys(entry["run_dir"] for entry in _journal().read() if name in (None, entry["name"]))
    return [run for run in (Run(Path(path)) for path in paths) if not _may_exist(run) and run.events.path.exists()]


def location() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "staffel" / "runs.jsonl"


def _may_exist(run: Run) -> bool:
    """A run that may no longer be read must not hide the others. Opening it says what is wrong."""
    try:
        return run.exists()
    except OSError:
        return True


def runs_called(text: str) -> list[Run]:
    """What is at hand comes before what is remembered."""
    at_hand = [run for run in (Run(Path(text)), Run(Path("runs", text))) if run.exists()]
    return at_hand[:1] or known_runs(text)


def archives_of(text: str) -> list[Path]:
    """Of the runs with this name or directory, also of those that are gone. The newest comes last."""
    places = {os.path.realpath(text), os.path.realpath(Path("runs", text))}
    entries = [entry for entry in _journal().read() if "archive" in entry]
    meant = [it for it in entries if it["run_dir"] in places] or [it for it in entries if it["name"] == text]
    archives = [Path(entry["archive"]) for entry in meant]
    # A colleague may have closed theirs since.
    return [path for path in archives if os.access(path, os.X_OK) or not os.access(path, os.F_OK)]


def find_run(text: str) -> Run:
    """RUN on the command line: a run directory, or a run's name."""
    runs = runs_called(text)
    if len(runs) > 1:
        raise InputError(f"Several runs are called {text}. Name one:\n" + "\n".join(f"  {run.path}" for run in runs))
    if not runs and (archives := [path for path in archives_of(text) if path.exists()]):
        raise InputError(f"The directory of {text} is gone. `submit {text}` brings it back from {archives[-1]}.")
    if not runs and (damaged := remains(text)):
        raise InputError(f"{damaged[-1].path} has lost its run.json, perhaps to a purge. Copy that of another run.")
    if not runs:
        raise InputError(f"{text} is neither a run directory nor a run's name. `staffel status` lists your runs.")
    return Run.open(runs[0].path)


def _journal() -> Journal:
    return Journal(location())
