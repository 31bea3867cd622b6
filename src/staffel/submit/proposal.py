"""Everything that `submit` works out before it writes or queues anything."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from staffel.cluster.script import Inputs, rank_python, render, sbatch_options
from staffel.cluster.sites.pinning import Pin, plan_pinning
from staffel.data.corpus.datasets import Dataset
from staffel.data.provenance import StoredTokenizerIdentity, TokenizerIdentity
from staffel.data.tokenfile import TokenFile
from staffel.errors import InputError, StaffelError
from staffel.models.training_rules import validate
from staffel.plan.forecast import Plan
from staffel.report.damage import refusal_of_remains
from staffel.report.submission_status import ACTIVE_STATES, SubmissionStatus, query_status
from staffel.run import copies, sharing, software
from staffel.run.checkpoints import past_saves
from staffel.run.checkpoints.committed import Checkpoint
from staffel.run.directory import Run, Submission
from staffel.run.takeover import Takeover
from staffel.spec.changes import Change, spec_changes
from staffel.spec.findings import Findings
from staffel.spec.loading.load import Origins
from staffel.spec.schema.keys import OnChange, PathText
from staffel.spec.schema.trainer import InitFrom, Spec
from staffel.spec.validation.megatron_fields import check_ignored_fields
from staffel.storage.archive import Archive
from staffel.storage.copier import ProgressCallback
from staffel.storage.receipts import SourceFile
from staffel.storage.staging import Staging
from staffel.storage.token_header import SUFFIXES
from staffel.submit.checks.environment import check_surroundings
from staffel.submit.checks.file_systems import check_room, plan_staging
from staffel.submit.checks.secrets import Secrets, regain_secrets
from staffel.submit.existing_run import continuation, live_change
from staffel.submit.existing_run.continuation import Consent
from staffel.submit.existing_run.new_owner import choose_own_places
from staffel.submit.existing_run.restore import Recall
from staffel.submit.frozen_code import Code, choose_code
from staffel.submit.precondition import Basis
from staffel.submit.target import load_branch, load_target
from staffel.workloads.megatron import lora_needs, memory_fit
from staffel.workloads.megatron.carried_over import inherit
from staffel.workloads.megatron.data import token_files
from staffel.workloads.megatron.data.blend_changes import blend_changes, tokenizer_changes
from staffel.workloads.megatron.data.content_changes import content_changes
from staffel.workloads.megatron.data.held_out import Split
from staffel.workloads.megatron.init_from.parent_checkpoint import Lineage, Origin
from staffel.workloads.megatron.step_checks import Start, check_updates
from staffel.workloads.megatron.tokens.vocabulary import check_vocabulary
from staffel.workloads.registry import workload_for


@dataclass(frozen=True)
class Proposal:
    spec: Spec
    origins: Origins
    sets: list[Dataset]
    pins: list[Pin]
    basis: Basis
    secrets: Secrets
    script: str
    checkpoint: Checkpoint | None
    changes: list[Change]
    warnings: list[str]
    # Set if the run is queued, running or finished as it is, so that there is nothing to submit.
    already: SubmissionStatus | None = None
    tokenizer: StoredTokenizerIdentity | None = None
    staging: Staging | None = None
    to_stage: Sequence[SourceFile] = ()  # What scratch lacks.
    plan: Plan | None = None
    old: Spec | None = None  # What the changes are held against.
    live_step: int | None = None  # Where the run is, if it is running.
    takeover: Takeover | None = None
    origin: Origin | None = None
    code: Code = dataclasses.field(default_factory=Code)
    goes_back: bool = False  # Whether the checkpoints after `checkpoint` are to be set aside.

    @property
    def submission(self) -> Submission:
        """Where it would be frozen."""
        return self.basis.next_submission

    @property
    def is_running(self) -> bool:
        return self.live_step is not None

    @property
    def group(self) -> int | None:
        """The one that may steer the run."""
        return sharing.group_for(self.submission.run) if self.spec.share else None


@dataclass(frozen=True)
class _Past:
    """The submission that a new one is held against: the run's last, or in a new branch the parent's."""

    spec: Spec | None
    sets: list[Dataset]
    tokenizer: TokenizerIdentity | None

    @classmethod
    def of(cls, submission: Submission | None) -> "_Past":
        if submission is None:
            return cls(None, [], None)
        tokenizer = TokenizerIdentity.from_json(submission.read("tokenizer")) if submission.has("tokenizer") else None
        return cls(submission.spec(), [Dataset.from_json(each) for each in submission.read("data")], tokenizer)

    def changes(self, spec: Spec, sets: Sequence[Dataset], tokenizer: TokenizerIdentity | None) -> list[Change]:
        changes = [*spec_changes(self.spec, spec), *blend_changes(self.sets, sets)] if self.spec else []
        # These keys follow from the data, whose own changes are listed.
        changes = [change for change in changes if not change.key.startswith("data.learnt.")]
        return [*changes, *tokenizer_changes(self.tokenizer, tokenizer)]

    def vouched_for(self, spec: Spec) -> TokenizerIdentity | None:
        """Return the tokenizer that `data.tokenizer` is known to name, without looking at it again."""
        if self.spec and self.tokenizer and spec.data.tokenizer in (self.spec.data.tokenizer, self.tokenizer.name):
            return self.tokenizer
        return None


def propose(
    target: str,
    overrides: Sequence[str],
    consent: Consent,
    workshop: Path,
    *,
    dry_run: bool = False,
    report: ProgressCallback = lambda *_: None,
    is_trial: bool = False,
) -> Proposal:
    """Raises InputError with every fault found. `workshop` is a temporary directory. A trial has new weights.

    All that it ever writes is what a purge has taken from the run, and `report` follows that.
    """
    findings = Findings(dry_run=dry_run)
    recall = Recall(None if consent.branch else consent.from_step, findings, report)
    if consent.branch:
        (spec, origins), amended = load_branch(target, consent.branch, consent.from_step, overrides, findings), None
        consent = dataclasses.replace(consent, from_step=None)
    else:
        spec, origins, amended = load_target(target, overrides, findings, recall)
    spec.init_from = InitFrom() if is_trial else spec.init_from
    regain_secrets(spec, findings)
    basis, is_amended = _open_run(spec, findings, recall), amended is not None
    if amended and basis.exists and not dry_run:
        amended.check_no_one_came_between(basis)
    last = basis.last
    if spec.lora.rank:
        lora_needs.check_needs(spec, findings, is_trial=is_trial)
    origin = Origin.lacked_by(spec, last, findings)
    parent = origin and origin.branches_from
    past = _Past.of(parent.submission if parent else last)
    check_ignored_fields(spec, past.spec, findings)
    sharing.fill_in_share(spec, past.spec, is_named="share" in origins.chosen)
    # Where the spec comes from. With the weights alone, the parent's spec counts for the data and the tokenizer.
    source = _Past.of(origin.parent.submission) if origin and origin.parent and not past.spec else past
    keeps_files = is_amended or parent or consent.branch
    kept = token_files.files_to_keep(spec, source.spec, source.sets) if keeps_files and source.spec else {}
    weights_from = origin.parent.submission if origin and origin.parent else None
    split = Split(spec, parent.submission if parent else last, weights_from)
    sets = token_files.survey(spec, findings, workshop, kept, split)
    tokenizer = check_vocabulary(spec, sets, findings, vouched=source.vouched_for(spec))
    if sets:
        # It needs numpy, which a dry run without data does without.
        from staffel.workloads.megatron.tokens.special_tokens import settle_special_tokens

        settle_special_tokens(spec, sets, tokenizer, Lineage.of(spec, origin, last), findings)
    if spec.checkpoint.export:
        # It needs numpy, which a dry run otherwise does without.
        from staffel.workloads.megatron.export_setup import check_exports

        check_exports(spec, tokenizer or past.tokenizer, findings)
    run = Run(Path(spec.run_dir))
    files = [shard.file for each in token_files.moved(sets, workshop, run.data_dir) for shard in each.shards]
    staging = plan_staging(spec, files)
    to_stage = check_room(spec, staging, files, findings) if staging and not findings.errors else []
    findings.refuse_if_errors()

    now = query_status(last) if last else None
    is_running = bool(now and now.state == "running")
    checkpoint = parent.checkpoint if parent else continuation.starting_point(run, last, consent.from_step, findings)
    live_step = live_change.current_step(last) if last and is_running else None
    inherit(spec, past.spec, checkpoint, live_step)
    secrets = Secrets.of(spec, basis.next_submission, parent.submission if parent else last, findings)
    own_changes = (_Past.of(last) if parent else past).changes(spec, sets, tokenizer) + content_changes(last, files)
    if not is_running and (parent or not checkpoint):
        own_changes = [dataclasses.replace(change, rule=OnChange.FREE) for change in own_changes]
    own_changes = secrets.masked(own_changes)
    changes = own_changes
    if parent:
        since_parent = past.changes(spec, sets, tokenizer) + content_changes(parent.submission, files)
        changes = secrets.masked(continuation.branch_changes(parent, since_parent))
    coded = parent.submission if parent else last if checkpoint or (now and now.state in ACTIVE_STATES) else None
    code = choose_code(coded, changes, findings, update=consent.update_code)
    with _refusal_as_warning(findings):
        continuation.check_standing(now, consent)
        sharing.check_share(spec, last if now and now.state in ACTIVE_STATES else None)
        continuation.check_consent(run, own_changes, consent, is_amended=is_amended)
    changes = [*changes, *code.changes]
    _check_copy(run, spec, code, findings)
    if checkpoint:
        continuation.check_resumable(spec, checkpoint, live_step, findings)
    check_updates(spec, Start(past.spec, checkpoint, live_step, is_branch=bool(parent)))
    is_vouched = consent.assume_fits or memory_fit.has_fitted(last, changes)
    memory_fit.check_host_memory(spec, findings, is_vouched=is_vouched)
    if plan := memory_fit.plan_for(spec):
        memory_fit.check_fit(plan, findings, is_vouched=is_vouched)
    findings.refuse_if_errors()

    if last and (change := software.image_change(run, software.image_facts(spec.container.image))):
        findings.warn((), change)
    pins, takeover = plan_pinning(spec), None
    program = workload_for(basis.next_submission, spec.workload.name).command(rank_python(secrets.public_spec))
    inputs = Inputs(program, _data_paths(files, staging), secrets.variables)
    script = render(secrets.public_spec, pins, basis.next_submission, inputs)
    if (
        last
        and now
        and now.state in ACTIVE_STATES
        and (changes or not last.is_ours or live_change.is_half_submitted(last, now))
    ):
        with _refusal_as_warning(findings):
            options = sbatch_options(secrets.public_spec, pins, basis.next_submission)
            takeover = live_change.plan_takeover(last, now, spec, options, is_changed=bool(changes))
    already = now if now and not takeover and _nothing_to_do(now, spec, checkpoint) else None
    basics = (spec, origins, sets, pins, basis, secrets, script, checkpoint, changes, findings.warnings, already)
    steering = {"old": past.spec, "live_step": live_step, "takeover": takeover, "origin": origin, "code": code}
    steering["goes_back"] = consent.from_step is not None
    stored = StoredTokenizerIdentity(**known.stored_json()) if (known := tokenizer or past.tokenizer) else None
    return Proposal(*basics, stored, staging, to_stage, plan, **steering)  # type: ignore[arg-type]


def _open_run(spec: Spec, findings: Findings, recall: Recall) -> Basis:
    """Check the spec, and return the state of the run that it names."""
    validate(spec, findings)
    run = Run(Path(spec.run_dir))
    if findings.is_usable("run_dir") and not findings.dry_run and os.access(run.path, os.X_OK) and run.exists():
        sharing.check_access(run)
    named_archive = Archive.from_spec(spec)
    if findings.is_usable("run_dir"):
        choose_own_places(spec, findings)
    if named_archive and named_archive != Archive.from_spec(spec) and not findings.errors:
        # It is a colleague's, and may be private.
        with suppress(PermissionError):
            recall.from_archive(named_archive, run)
    check_surroundings(spec, findings)
    spec.checkpoint.archive = spec.checkpoint.archive and PathText(os.path.realpath(spec.checkpoint.archive))
    if not findings.errors and (archive := Archive.from_spec(spec)):
        recall.from_archive(archive, run)
    if not findings.is_usable("run_dir") or not run.exists():
        return Basis.of_nothing(run)
    basis = Basis.of(Run.open(run.path))
    with _refusal_as_warning(findings):
        _check_nothing_is_lost(run, basis)
    return basis


def _check_nothing_is_lost(run: Run, basis: Basis) -> None:
    """A new submission must not take a lost one's number, events or checkpoints for its own."""
    if refusal := refusal_of_remains(run):
        raise refusal
    if basis.last is None and (trace := past_saves.checkpoint_evidence(run)):
        raise InputError(
            f"{run.path} has trained ({trace}), and has lost submissions/, which says with which spec. "
            "Put that back from a backup, or use another run_dir."
        )
    if number := past_saves.lost_submission(run):
        lost = run.submission(number).path
        raise InputError(
            f"{run.path} has lost submissions/{number}, which holds its newest spec. Put it back from a backup. "
            f"To go on with the spec before it: touch {lost}.withdrawn"
        )


def _check_copy(run: Run, spec: Spec, code: Code, findings: Findings) -> None:
    is_tracked = spec.wandb.project or spec.tensorboard.dir
    if is_tracked and not code.knows_identities and (original := copies.find_original(run)):
        findings.error(
            "run_dir",
            f"this is a copy of {original}, and the Staffel that it keeps would write into that run's W&B run and "
            "TensorBoard directory. Add --update-code.",
        )


@contextmanager
def _refusal_as_warning(findings: Findings) -> Iterator[None]:
    """In a dry run."""
    try:
        yield
    except StaffelError as refusal:
        if not findings.dry_run:
            raise
        findings.warn((), f"A real submit would be refused. {refusal}")


def _data_paths(files: Sequence[TokenFile], staging: Staging | None) -> list[str]:
    """What a container must see."""
    prefixes = [file.source for file in staging.files if file.is_in_place] if staging else [it.prefix for it in files]
    has_copies = staging and len(prefixes) < len(files)
    return [prefix + suffix for prefix in prefixes for suffix in SUFFIXES] + (
        [staging.directory] if staging and has_copies else []
    )


def _nothing_to_do(now: SubmissionStatus, spec: Spec, checkpoint: Checkpoint | None) -> bool:
    return now.state in ACTIVE_STATES or (
        now.state == "finished" and checkpoint is not None and checkpoint.step == spec.train.steps
    )
