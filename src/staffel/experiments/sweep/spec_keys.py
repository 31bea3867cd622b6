"""Loads the keys that a sweep's file and a run's overrides give. Two runs are the same run if these are equal."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from staffel.errors import InputError
from staffel.experiments.short_runs import as_overrides
from staffel.run.directory import Run, Submission
from staffel.spec.findings import Findings
from staffel.spec.schema.keys import leaves
from staffel.spec.schema.launch import LaunchSpec
from staffel.spec.schema.trainer import Spec
from staffel.submit.checks.secrets import Secrets
from staffel.submit.existing_run.continuation import SubmitOptions
from staffel.submit.existing_run.restore import ArchiveRestorer
from staffel.submit.target import load_target

# These sections say where and how a job runs, and not what it computes, so the runs of a sweep may differ in them.
_OPERATIONAL = {"job", "site", "fallback_site", "share", "checkpoint", "notify", "wandb", "tensorboard", "evaluation"}
# Every run is loaded under the same name, so that keys which are derived from it compare as equal.
_STAND_INS = ("name=NAME", "run_dir=/RUN_DIR")


@dataclass(frozen=True)
class LoadedKeys:
    spec: LaunchSpec
    values: dict[str, Any]  # By dotted key, as JSON holds them. Placeholders stand in for the secrets.
    chosen: list[str]  # The keys that the file or an override has set.
    secret_keys: list[str]

    @property
    def fingerprint(self) -> str:
        return json.dumps(self.values, sort_keys=True)

    def changes_since(self, old: Mapping[str, Any]) -> dict[str, str]:
        """Describe each key that differs from `old`. A key that only a newer Staffel has is no change unless chosen."""
        keys = [*old, *(key for key in self.chosen if key in self.values and key not in old)]
        # An `old` text that equals the new one also covers NaN, which equals nothing.
        texts = {key: (_describe(old.get(key)), _describe(self.values.get(key))) for key in keys}
        return {key: f"{key}: {before} -> {now}" for key, (before, now) in texts.items() if before != now}


def load(spec_file: str, overrides: Sequence[str], findings: Findings) -> LaunchSpec:
    return load_target(spec_file, overrides, SubmitOptions(), findings, _no_restorer(findings)).spec


def load_keys(spec_file: str, overrides: Sequence[str], *, dry_run: bool) -> LoadedKeys:
    """Return a run's keys, or raise InputError if they cannot be read."""
    findings = Findings(dry_run=dry_run)
    target = load_target(spec_file, [*overrides, *_STAND_INS], SubmitOptions(), findings, _no_restorer(findings))
    findings.refuse_if_errors()
    secrets = Secrets.find(target.spec, Run(Path(target.spec.run_dir)).submission(1), None, findings)
    findings.refuse_if_errors()
    values = {".".join(path): value for path, value in leaves(dataclasses.asdict(secrets.public_spec))}
    secret_keys = [".".join(path) for path in secrets.values]
    return LoadedKeys(target.spec, json.loads(json.dumps(values)), target.origins.chosen, secret_keys)


def changed_secrets(spec: LaunchSpec, keys: LoadedKeys, stored: Submission) -> dict[str, str]:
    """Describe each secret whose value in `spec` is not the stored one. `keys` has only placeholders for them."""
    new, old = (dict(leaves(dataclasses.asdict(each))) for each in (spec, stored.launch_spec()))
    changed = (".".join(path) for path, value in new.items() if value != old.get(path))
    return {key: f"another value of {key}" for key in changed if key in keys.secret_keys}


def settled_start(spec_file: str, overrides: Sequence[str], earlier: Run | None) -> list[str]:
    """Return an override that fixes the step of `init_from`, since the run that it names may save a newer one.

    That is the step from which the `earlier` run has started, unless the spec asks for another.
    """
    place = as_overrides({"run_dir": earlier.path}) if earlier else []
    # The faults are reported when each run is loaded.
    with suppress(InputError):
        spec = load(spec_file, [*overrides, *_STAND_INS, *place], Findings(dry_run=True))
        if isinstance(spec, Spec) and spec.init_from.step:
            return [f"init_from.step={spec.init_from.step}"]
    return []


def is_operational(key: str) -> bool:
    return key.partition(".")[0] in _OPERATIONAL


def _describe(value: Any) -> str:
    return "unset" if value is None else value if isinstance(value, str) else json.dumps(value)


def _no_restorer(findings: Findings) -> ArchiveRestorer:
    # A spec file restores nothing while it is loaded.
    return ArchiveRestorer(None, findings, lambda *_: None)
