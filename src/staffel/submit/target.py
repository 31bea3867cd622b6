"""Turns what `submit` was given into a spec: a file's, a run's stored one, or that of a new branch."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

from staffel.convert.init_from import inherited_keys
from staffel.errors import InputError
from staffel.report.damage import find_run, refuse_remains
from staffel.run import registry, sharing
from staffel.run.directory import Run
from staffel.spec.findings import Findings, display_path, join_with_or
from staffel.spec.loading import layers
from staffel.spec.loading.load import Origins, amend_spec, load_spec
from staffel.spec.schema.keys import PathText
from staffel.spec.schema.trainer import Spec
from staffel.submit.existing_run.restore import Recall
from staffel.submit.precondition import Basis


def load_target(
    target: str, overrides: Sequence[str], findings: Findings, recall: Recall
) -> tuple[Spec, Origins, Basis | None]:
    """Return the spec. If it is a run's stored one, also return the state of the run from before it was read."""
    if not Run(Path(target)).exists() and (path := layers.find_spec(target)):
        return *_load_file(path, overrides, findings), None
    target, original = recall.run_called(target)
    refuse_remains(target)
    if not registry.runs_named(target):
        raise InputError(
            f"{target} is neither a spec file nor a run. Bundled specs: {join_with_or(layers.bundled_specs())}."
        )
    run = registry.find_run(target)
    if (last := (basis := Basis.of(run)).last) is None:
        raise InputError(f"{run.path} holds no spec, since its first submit failed. Submit the spec file again.")
    findings.default_place, stored = display_path(last.path / "spec.json"), last.spec()
    stored.run_dir = PathText(str((original or run).path))
    stored.share = sharing.share_in_force(run)
    spec, origins = amend_spec(stored, Origins(**last.read("origins")), overrides, findings)
    for key in ("name", "run_dir"):
        if getattr(spec, key) != getattr(stored, key):
            findings.reject(key, f"a run keeps its {key}. For a new run, use --branch NAME, or the spec file.")
    return spec, origins, basis


def load_branch(
    parent: str, name: str, step: int | None, overrides: Sequence[str], findings: Findings
) -> tuple[Spec, Origins]:
    """It lies beside its parent, and has that one's spec and site."""
    run = find_run(parent)
    last = run.require_submission()
    findings.default_place = display_path(last.path / "spec.json")
    keys = {"name": name, "run_dir": run.path.parent / name, "site.profile": last.spec().site.profile}
    keys |= {"init_from.path": run.path, "init_from.load": "all", "init_from.step": step or "null"}
    words = [*(f"{key}={value}".replace("$", "\\$") for key, value in keys.items()), *overrides]
    return _load_file(None, words, findings, is_branch=True)


def _load_file(
    path: Path | None, overrides: Sequence[str], findings: Findings, *, is_branch: bool = False
) -> tuple[Spec, Origins]:
    spec, origins = load_spec(path, overrides, findings, functools.partial(inherited_keys, is_branch=is_branch))
    spec.run_dir = PathText(os.path.realpath(spec.run_dir)) if findings.is_usable("run_dir") else spec.run_dir
    return spec, origins
