"""Works out and checks everything about a submit, before anything is queued.

It writes nothing to the run, except to restore lost files from the archive.
"""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from staffel.cluster.script import rank_python, render, sbatch_options
from staffel.cluster.sites.pinning import Pin, plan_pinning
from staffel.errors import StaffelError
from staffel.report.submission_status import SubmissionStatus, query_status
from staffel.run import copies, sharing, software
from staffel.run.directory import Run, Submission
from staffel.run.takeover import Takeover
from staffel.spec.changes import Change
from staffel.spec.findings import Findings
from staffel.spec.loading.load import Origins
from staffel.spec.plugins.tracebacks import blaming_plugins
from staffel.spec.schema.keys import OnChange, PathText
from staffel.storage.archive import Archive
from staffel.storage.copier import ProgressCallback
from staffel.submit.checks.file_systems import check_file_systems, choose_own_places
from staffel.submit.checks.plugins import check_plugins
from staffel.submit.checks.programs import check_programs
from staffel.submit.checks.secrets import Secrets, refill_secrets
from staffel.submit.checks.wandb_setup import check_wandb
from staffel.submit.existing_run import continuation, live_change
from staffel.submit.existing_run.continuation import SubmitOptions
from staffel.submit.existing_run.restore import ArchiveRestorer
from staffel.submit.existing_run.save_interval import keep_save_interval
from staffel.submit.frozen_code import FrozenCode, choose_code
from staffel.submit.snapshot import RunSnapshot
from staffel.submit.target import Target, load_target
from staffel.workloads.planner import Request, WorkloadPlanner
from staffel.workloads.registry import planner_class
from staffel.workloads.size_choice import SizeChoice


@dataclass(frozen=True)
class Listener:
    """Receives a submit's messages. `progress` takes a title, and yields a callback for the bytes copied."""

    say: Callable[[str], None] = lambda _: None
    warn: Callable[[str], None] = lambda _: None
    progress: Callable[[str], AbstractContextManager[ProgressCallback]] = lambda _: nullcontext(lambda *_: None)


SILENT = Listener()


@dataclass(frozen=True)
class Proposal:
    """A submission that has passed every check, and is not written yet."""

    planner: WorkloadPlanner[Any]
    origins: Origins
    snapshot: RunSnapshot
    secrets: Secrets
    changes: list[Change]
    code: FrozenCode
    size_choice: SizeChoice
    pins: list[Pin]
    script: str
    sbatch_options: dict[str, str]
    takeover: Takeover | None
    status_if_no_job_needed: SubmissionStatus | None  # Set if the run needs no new job: it is live or finished.

    @property
    def spec(self) -> Any:
        """The spec, as an instance of the workload's own subclass of `LaunchSpec`."""
        return self.planner.spec

    @property
    def warnings(self) -> list[str]:
        return self.planner.findings.warnings

    @property
    def submission(self) -> Submission:
        """The submission that this proposal would become."""
        return self.snapshot.next_submission

    @property
    def is_running(self) -> bool:
        return self.planner.live_step is not None

    def check_run_is_unchanged(self) -> None:
        self.snapshot.check_still_holds(was_running=self.is_running)


@blaming_plugins()
def propose(
    target: str,
    overrides: Sequence[str],
    options: SubmitOptions,
    temp_dir: Path,
    *,
    dry_run: bool = False,
    report: ProgressCallback = lambda *_: None,
    is_trial: bool = False,
) -> Proposal:
    """Return what a submit of a spec file or a run would do, or raise InputError with every fault found.

    Nothing is written outside `temp_dir`, except that purged or lost files are restored from the archive.
    `report` gets the progress of that restore.
    """
    findings = Findings(dry_run=dry_run)
    # With --branch, --from-step names a step of the parent. The new run itself has no step to go back to.
    restorer = ArchiveRestorer(None if options.branch else options.from_step, findings, report)
    loaded = load_target(target, overrides, options, findings, restorer)
    is_stored_spec = bool(loaded.amended_run or options.branch)
    request = Request(temp_dir, restorer.from_step, is_trial, is_stored_spec, options.assume_fits)
    proposer = _Proposer(loaded, options, request, findings)

    proposer.check_spec()
    proposer.check_access(restorer)
    proposer.check_surroundings()
    proposer.restore_from_archive(restorer)
    proposer.open_run()
    proposer.survey_inputs()
    findings.refuse_if_errors()

    proposer.find_start()
    proposer.find_changes()
    proposer.choose_code()
    proposer.check_permission()
    proposer.check_start()
    findings.refuse_if_errors()

    proposer.choose_sizes()
    findings.refuse_if_errors()

    return proposer.plan_job()


class _Proposer:
    """The stages of `propose`, in their order. Each keeps what it finds in attributes, for the later ones."""

    def __init__(self, target: Target, options: SubmitOptions, request: Request, findings: Findings) -> None:
        self.spec, self.origins, self.amended_run = target
        self.options, self.findings = dataclasses.replace(options, from_step=request.from_step), findings
        self.planner = planner_class(self.spec.workload.name)(self.spec, request, findings)
        self.run = self.planner.run

    def check_spec(self) -> None:
        refill_secrets(self.spec, self.findings)
        self.planner.check_spec()

    def check_access(self, restorer: ArchiveRestorer) -> None:
        """Check that this user may write to the run. In a colleague's run, switch to the user's own archive."""
        spec, findings, run = self.spec, self.findings, self.run
        named_archive = Archive.from_spec(spec)
        if findings.is_usable("run_dir"):
            if not findings.dry_run and os.access(run.path, os.X_OK) and run.exists():
                sharing.check_access(run)
            choose_own_places(spec, findings)
        if named_archive and named_archive != Archive.from_spec(spec) and not findings.errors:
            # `choose_own_places` replaced a colleague's archive with ours. Restore from theirs if we may read it.
            with suppress(PermissionError):
                restorer.from_archive(named_archive, run)

    def check_surroundings(self) -> None:
        """Check the programs and the directories that the job needs."""
        check_programs(self.spec, self.findings)
        check_plugins(self.spec, self.findings)
        check_wandb(self.spec, self.findings)
        check_file_systems(self.planner)

    def restore_from_archive(self, restorer: ArchiveRestorer) -> None:
        spec = self.spec
        spec.checkpoint.archive = spec.checkpoint.archive and PathText(os.path.realpath(spec.checkpoint.archive))
        if not self.findings.errors and (archive := Archive.from_spec(spec)):
            restorer.from_archive(archive, self.run)

    def open_run(self) -> None:
        """Take a snapshot of the run that the spec names, which may not exist yet."""
        findings, run = self.findings, self.run
        exists = findings.is_usable("run_dir") and run.exists()
        self.snapshot = RunSnapshot.take(Run.open(run.path)) if exists else RunSnapshot.empty(run)
        self.last_submission = self.snapshot.last
        if not exists:
            return
        with _refusal_as_warning(findings):
            continuation.check_nothing_is_lost(run)
        if self.amended_run and not findings.dry_run:
            self.amended_run.check_no_other_command(self.snapshot)
        workload = self.last_submission.launch_spec().workload if self.last_submission else self.spec.workload
        if workload.name != self.spec.workload.name:
            findings.abort("workload.name", f"{run.path} is a run of {workload.name}. Use another name or run_dir.")

    def survey_inputs(self) -> None:
        """Let the workload find its input files and, if this is a new branch, the parent submission."""
        self.planner.survey(self.last_submission)
        self.baseline_submission = self.planner.branch_parent or self.last_submission
        sharing.fill_in_share(self.spec, is_named="share" in self.origins.chosen)
        keep_save_interval(self.spec, self.origins, self.last_submission)

    def find_start(self) -> None:
        """Find whether the run has a job, and which checkpoint it resumes from."""
        self.status = query_status(self.last_submission) if self.last_submission else None
        state = self.status.state if self.status else None
        self.active_submission = self.last_submission if self.status and self.status.has_job else None
        live_step = (
            live_change.current_step(self.active_submission) if self.active_submission and state == "running" else None
        )
        self.planner.find_start(self.last_submission, live_step)

    def find_changes(self) -> None:
        """Find the changes to the run, which may need consent. A new branch is compared with its parent instead."""
        planner, parent = self.planner, self.planner.branch_parent
        self.secrets = Secrets.find(self.spec, self.snapshot.next_submission, self.baseline_submission, self.findings)
        changes = self.secrets.masked(planner.changes_since(self.last_submission)) if self.last_submission else []
        has_trained = planner.live_step is not None or (planner.resume_step is not None and not parent)
        if not has_trained:
            changes = [dataclasses.replace(change, rule=OnChange.FREE) for change in changes]
        self.changes = self.own_changes = changes
        if parent:
            self.changes = self.secrets.masked(continuation.branch_changes(parent.run, planner.changes_since(parent)))

    def choose_code(self) -> None:
        """Choose the code to freeze. A run with a checkpoint or a job keeps its code. A branch gets its parent's."""
        spec, findings = self.spec, self.findings
        keeps_code_of = self.active_submission if self.planner.resume_step is None else self.baseline_submission
        self.code = choose_code(spec, keeps_code_of, self.changes, findings, update=self.options.update_code)
        self.changes = [*self.changes, *self.code.changes]
        is_tracked = spec.wandb.project or spec.tensorboard.dir
        if is_tracked and not self.code.knows_identities and (original := copies.find_original(self.run)):
            findings.error(
                "run_dir",
                f"this is a copy of {original}, and the Staffel that it keeps would write into that run's W&B run and "
                "TensorBoard directory. Add --update-code.",
            )

    def check_permission(self) -> None:
        """Refuse what the run's state, its owner or the user's options do not allow."""
        with _refusal_as_warning(self.findings):
            continuation.check_job_state(self.status, self.options)
            sharing.check_share(self.spec, self.active_submission)
            continuation.check_consent(self.run, self.own_changes, self.options, is_amended=bool(self.amended_run))

    def check_start(self) -> None:
        """Check that the run can continue with the changes, and warn if the container image has been replaced."""
        self.planner.check_start(self.changes)
        if self.last_submission and not self.findings.errors:
            image = software.image_facts(self.spec.container.image)
            if change := software.image_change(self.run, image):
                self.findings.warn((), change)

    def choose_sizes(self) -> None:
        self.size_choice = self.planner.choose_sizes(self.changes)

    def plan_job(self) -> Proposal:
        """Render the job script, and decide whether a job is needed and how it takes over from a live one."""
        planner, status, changes, secrets = self.planner, self.status, self.changes, self.secrets
        spec, submission, pins = secrets.public_spec, self.snapshot.next_submission, plan_pinning(self.spec)
        program, sizes = planner.program(submission, rank_python(spec)), self.size_choice.sizes
        script = render(spec, pins, submission, program, has_secrets=secrets.has_variables, sizes=sizes)
        directives, takeover = sbatch_options(spec, pins, submission, sizes), None
        active = self.active_submission
        if active and status and (changes or live_change.needs_takeover_without_changes(active, status)):
            with _refusal_as_warning(self.findings):
                takeover = live_change.plan_takeover(active, status, spec, directives, is_changed=bool(changes))
        is_finished = status and status.state == "finished" and not planner.has_steps_left(changes)
        needs_job = not is_finished and (takeover or not active)
        return Proposal(
            planner,
            self.origins,
            self.snapshot,
            secrets,
            changes,
            self.code,
            self.size_choice,
            pins,
            script,
            directives,
            takeover,
            status_if_no_job_needed=None if needs_job else status,
        )


@contextmanager
def _refusal_as_warning(findings: Findings) -> Iterator[None]:
    """Turn a refusal into a warning if this is a dry run."""
    try:
        yield
    except StaffelError as refusal:
        if not findings.dry_run:
            raise
        findings.warn((), f"A real submit would be refused. {refusal}")
