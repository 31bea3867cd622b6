"""Gives whoever takes a shared run over their own archive and TensorBoard directory, since only the run is shared."""

import os
from pathlib import Path

from staffel.run import sharing
from staffel.run.directory import Run
from staffel.spec.findings import Findings
from staffel.spec.schema.keys import PathText
from staffel.spec.schema.launch import LaunchSpec
from staffel.system import permissions


def choose_own_places(spec: LaunchSpec, findings: Findings) -> None:
    """Point the spec at places that this user may write to. The first owner gets theirs back when they return."""
    run = Run(Path(spec.run_dir))
    if sharing.shared_with(run) is None or not os.access(run.path, os.X_OK) or not run.exists():
        return
    if spec.checkpoint.archive:
        spec.checkpoint.archive = _writable("checkpoint.archive", spec.checkpoint.archive, spec.name, findings)
    if spec.tensorboard.dir:
        spec.tensorboard.dir = _writable("tensorboard.dir", spec.tensorboard.dir, "", findings)


def _writable(key: str, directory: PathText, name: str, findings: Findings) -> PathText:
    """Return a directory in which `name` can be written. Where there is none, the spec's stays, and is refused."""
    common = permissions.shared_directory(Path(directory))
    candidates = (Path(directory), common, permissions.per_user_directory(common))
    chosen = next((place for place in candidates if permissions.may_write(place / name)), Path(directory))
    if not permissions.may_write(chosen / name):
        findings.error_unless_dry_run(key, f"{chosen / name} is not yours to write. Set {key} to a place of yours.")
    if chosen == Path(directory):
        return directory
    findings.warn(key, f"{Path(directory, name)} is not yours to write, so the run goes on with {key}={chosen}.")
    return PathText(str(chosen))
