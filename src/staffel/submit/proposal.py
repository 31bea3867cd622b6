"""Everything that `submit` works out before it writes or queues anything."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from staffel.cluster.pinning import Pin, plan_pinning
from staffel.cluster.script import render
from staffel.data.archive import Archive
from staffel.data.copier import Report
from staffel.data.corpus import TokenSet
from staffel.data.header import SUFFIXES
from staffel.data.provenance import Identity
from staffel.data.receipts import Item
from staffel.data.staging import Staging
from staffel.data.tokenfile import TokenFile
from staffel.errors import InputError, StaffelError
from staffel.plan.forecast import Plan
from staffel.report.standing import ACTIVE, Standing, standing
from staffel.run import registry, software
from staffel.run.checkpoints import Checkpoint
from staffel.run.directory import Run, Submission
from staffel.spec import layers
from staffel.spec.findings import Findings, either, shown
from staffel.spec.kinds import PathText
from staffel.spec.load import Origins, amend_spec, load_spec
from staffel.spec.schema import Spec
from staffel.spec.validate import validate
from staffel.submit import continuation, fit, survey
from staffel.submit.changes import Change, Weight, blend_changes, spec_changes, tokenizer_changes
from staffel.submit.continuation import Consent
from staffel.submit.inheritance import inherit
from staffel.submit.recall import Recall
from staffel.submit.storage import check_room, plan_staging
from staffel.submit.surroundings import check_surroundings
from staffel.submit.vocabulary import check_vocabulary


@dataclass(frozen=True)
class Proposal:
    spec: Spec
    origins: Origins
    sets: list[TokenSet]
    pins: list[Pin]
    submission: Submission  # Where it would be frozen.
    script: str
    checkpoint: Checkpoint | None
    changes: list[Change]
    warnings: list[str]
    # Set if the run is queued, running or finished as it is, so that there is nothing to submit.
    already: Standing | None = None
    tokenizer: Identity | None = None
    staging: Staging | None = None
    to_stage: Sequence[Item] = ()  # What scratch lacks.
    plan: Plan | None = None


def propose(
    target: str,
    overrides: Sequence[str],
    consent: Consent,
    workshop: Path,
    *,
    dry_run: bool = False,
    report: Report = lambda *_: None,
) -> Proposal:
    """Raises InputError with every fault found. `workshop` is a temporary directory.

    All that it ever writes is what a purge has taken from the run, and `report` follows that.
    """
    findings = Findings(dry_run=dry_run)
    recall = Recall(consent.from_step, findings, report)
    spec, origins, is_amended = _load(target, overrides, findings, recall)
    validate(spec, findings)
    check_surroundings(spec, findings)
    run = Run(Path(spec.run_dir))
    spec.checkpoint.archive = spec.checkpoint.archive and PathText(os.path.realpath(spec.checkpoint.archive))
    if not findings.errors and (archive := Archive.of(spec)):
        recall.from_archive(archive, run)
    last = Run.open(run.path).last_submission() if findings.usable("run_dir") and run.exists() else None
    old, old_sets = (last.spec(), [TokenSet.from_json(each) for each in last.read("data")]) if last else (None, [])
    kept = survey.files_to_keep(spec, old, old_sets) if is_amended and old else {}
    sets = survey.survey(spec, findings, workshop, kept)
    old_tokenizer = Identity(**last.read("tokenizer")) if last and last.has("tokenizer") else None
    vouched = old_tokenizer if old and old.data.tokenizer == spec.data.tokenizer else None
    tokenizer = check_vocabulary(spec, sets, findings, vouched=vouched)
    files = [shard.file for each in survey.moved(sets, workshop, run.own_data) for shard in each.shards]
    staging = plan_staging(spec, files)
    to_stage = check_room(spec, staging, files, findings) if staging and not findings.errors else []
    findings.refuse_if_errors()

    now = standing(last) if last else None
    checkpoint = continuation.starting_point(run, consent.from_step, findings) if last or consent.from_step else None
    inherit(spec, old, checkpoint)
    changes = [*spec_changes(old, spec), *blend_changes(old_sets, sets)] if old else []
    changes += tokenizer_changes(old_tokenizer, tokenizer)
    if not checkpoint:
        changes = [dataclasses.replace(change, weight=Weight.FREE) for change in changes]
    try:
        continuation.check_standing(now, changes, consent)
        continuation.check_consent(run, changes, consent, is_amended=is_amended)
    except StaffelError as refusal:
        if not dry_run:
            raise
        findings.warn((), f"A real submit would be refused. {refusal}")
    if checkpoint:
        continuation.check_resumable(spec, run, checkpoint, findings)
    if plan := fit.plan_for(spec):
        fit.check_fit(plan, findings, is_vouched=consent.assume_fits or fit.has_fitted(last, changes))
    findings.refuse_if_errors()

    if last and (change := software.image_change(run, software.image_facts(spec.container.image))):
        findings.warn((), change)
    pins = plan_pinning(spec)
    submission = run.submission(last.number + 1 if last else 1)
    script = render(spec, pins, submission, _data_paths(files, staging))
    already = now if now and _nothing_to_do(now, spec, checkpoint) else None
    basics = (spec, origins, sets, pins, submission, script, checkpoint, changes, findings.warnings, already)
    return Proposal(*basics, tokenizer or old_tokenizer, staging, to_stage, plan)


def _data_paths(files: Sequence[TokenFile], staging: Staging | None) -> list[str]:
    """What a container must see."""
    prefixes = [file.source for file in staging.files if file.is_in_place] if staging else [it.prefix for it in files]
    has_copies = staging and len(prefixes) < len(files)
    return [prefix + suffix for prefix in prefixes for suffix in SUFFIXES] + (
        [staging.directory] if staging and has_copies else []
    )


def _load(target: str, overrides: Sequence[str], findings: Findings, recall: Recall) -> tuple[Spec, Origins, bool]:
    """The spec, and whether it is a run's stored one."""
    if not Run(Path(target)).exists() and (path := layers.find_spec(target)):
        spec, origins = load_spec(path, overrides, findings)
        spec.run_dir = PathText(os.path.realpath(spec.run_dir)) if findings.usable("run_dir") else spec.run_dir
        return spec, origins, False
    target, original = recall.run_called(target)
    if not registry.runs_called(target):
        raise InputError(f"{target} is neither a spec file nor a run. Bundled specs: {either(layers.bundled_specs())}.")
    run = registry.find_run(target)
    if (last := run.last_submission()) is None:
        raise InputError(f"{run.path} holds no spec, since its first submit failed. Submit the spec file again.")
    findings.default_place, stored = shown(last.path / "spec.json"), last.spec()
    stored.run_dir = PathText(str((original or run).path))
    spec, origins = amend_spec(stored, Origins(**last.read("origins")), overrides, findings)
    for key in ("name", "run_dir"):
        if getattr(spec, key) != getattr(stored, key):
            findings.reject(key, f"a run keeps its {key}. For a new run, submit the spec file with name=NEW.")
    return spec, origins, True


def _nothing_to_do(now: Standing, spec: Spec, checkpoint: Checkpoint | None) -> bool:
    return now.state in ACTIVE or (
        now.state == "finished" and checkpoint is not None and checkpoint.step == spec.train.steps
    )
