"""Works out and checks everything about a sweep, before any of its runs is written or queued."""

import dataclasses
import enum
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from staffel.cluster.scheduler import slurm
from staffel.cluster.scheduler.interface import scheduler_for
from staffel.errors import InputError
from staffel.experiments.short_runs import as_overrides
from staffel.experiments.sweep import spec_keys
from staffel.experiments.sweep.entries import Entry
from staffel.experiments.sweep.membership import Wanted, match, placed
from staffel.experiments.sweep.messages import Messages
from staffel.experiments.sweep.mutual_checks import check_among_runs
from staffel.plan.failures import DAY
from staffel.report.submission_status import ACTIVE_STATES, query_status
from staffel.run import copies, events
from staffel.run.checkpoints import committed
from staffel.run.directory import Run, Submission
from staffel.run.sweep import TURN_FILE, Member, Sweep, Turn, awaits_turn
from staffel.spec.findings import Findings, join_with_or
from staffel.spec.loading import layers
from staffel.spec.schema.launch import LaunchSpec
from staffel.spec.schema.trainer import Spec
from staffel.submit.existing_run.continuation import SubmitOptions
from staffel.submit.overview import cautions
from staffel.submit.proposal import SILENT, Listener, Proposal, propose
from staffel.system.reuse import reusing_results
from staffel.workloads.megatron.planner import MegatronPlanner
from staffel.workloads.megatron.trunks.outlook import expected_start
from staffel.workloads.megatron.trunks.planning import plan_branches
from staffel.workloads.megatron.trunks.shared_steps import Recipe

# Sites limit a user's submitted jobs, and each run with a job also has a successor in the queue.
DEFAULT_MAX_JOBS = 16
_QUICK_RUNS = 20  # The check of more takes long enough to be announced.
# Slurm's answer to a script does not depend on these options.
_OWN_SBATCH_OPTIONS = ("job-name", "chdir", "output")
# These keys decide which token files a submit makes itself.
_DATA_KEYS = ("data.root", "data.tokenizer", "data.eod", "data.chat_template")


@dataclass(frozen=True)
class SweepRequest:
    spec: str  # A spec file or a bundled spec. A sweep's directory continues that sweep's runs as they are.
    entries: Sequence[Entry] = ()
    fixed: Sequence[str] = ()  # The overrides of every run.
    directory: Path | None = None  # Unset: `RUN_DIR.sweep`.
    max_jobs: int | None = None  # Unset: the sweep's earlier cap, or else the default.
    shares_trunks: bool = True
    assume_fits: bool = False
    assume_ended: bool = False
    dry_run: bool = False
    stays: bool = False  # Whether the caller waits for the sweep's end, and so can start its runs itself.


class Action(enum.Enum):
    """What the command does with a run, or the state in which it leaves the run alone."""

    NEW = "new"
    CONTINUE = "continue"
    WAITING = "waiting"
    QUEUED = "queued"
    RUNNING = "running"
    FINISHED = "finished"


@dataclass(frozen=True)
class PlannedRun:
    member: Member
    run: Run
    action: Action
    proposal: Proposal | None = None  # None if the run needs no new submission.
    turn: Turn | None = None  # For a run that is yet to start.
    saved_steps: int = 0  # The steps that a new branch takes from its parent.
    gpu_hours_alone: float | None = None  # What that branch would cost without them.

    @property
    def gpu_hours(self) -> float | None:
        """The plan's estimate for the steps that are left. None on CPUs, for a user's script, or if it has a job."""
        return self.turn.gpu_hours if self.turn else None

    @property
    def spec(self) -> LaunchSpec:
        return self.proposal.spec if self.proposal else self.run.require_submission().launch_spec()


@dataclass(frozen=True)
class SweepPlan:
    earlier: Sweep | None  # The record that the plan builds on.
    sweep: Sweep  # The record as it will be.
    runs: list[PlannedRun]  # One for each entry. Entries that give the same spec share one.
    notes: list[str]
    warnings: list[str]

    @property
    def distinct_runs(self) -> list[PlannedRun]:
        return list({planned.member.name: planned for planned in self.runs}.values())

    @property
    def gpu_hours(self) -> float | None:
        """The GPU hours of all runs that are yet to start, or None unless each has an estimate."""
        hours = [planned.gpu_hours for planned in self.distinct_runs if planned.turn]
        return None if None in hours else sum(filter(None, hours))

    @property
    def saved_steps(self) -> int:
        return sum(planned.saved_steps for planned in self.distinct_runs)

    @property
    def saved_gpu_hours(self) -> float | None:
        """The GPU hours that the new branches save, or None if `gpu_hours` is unknown."""
        saved = ((run.gpu_hours_alone or 0) - (run.gpu_hours or 0) for run in self.distinct_runs if run.saved_steps)
        return None if self.gpu_hours is None else sum(saved)


@contextmanager
def plan_sweep(request: SweepRequest, listener: Listener = SILENT) -> Iterator[SweepPlan]:
    """Yield what the sweep would do, or raise InputError with every fault of every run. Nothing is written.

    `carry_out` must be called within the block, since the plan needs its temporary files.
    """
    with tempfile.TemporaryDirectory() as temp_dir, reusing_results():
        with slurm.AnswerCache().reused():
            plan = _Planner(request, Path(temp_dir), listener).plan()
        yield plan


class _Planner:
    """The stages of planning, in their order."""

    def __init__(self, request: SweepRequest, temp_dir: Path, listener: Listener) -> None:
        self._request, self._temp_dir, self._listener = request, temp_dir, listener
        self._errors, self._warnings, self._notes = Messages(), Messages(), list[str]()
        self._temp_dirs: dict[str, Path] = {}
        self._runs: dict[str, PlannedRun] = {}

    def plan(self) -> SweepPlan:
        if (count := len(self._request.entries)) > _QUICK_RUNS:
            self._listener.say(f"Checking {count} runs.")
        names = self._find_members()
        self._propose_all(list(dict.fromkeys(names)))
        self._errors.refuse_if_any(len(set(names)))
        if self._request.shares_trunks:
            self._share_trunks()
        self._check_branch_points()
        self._choose_cap()
        self._check_together()
        self._errors.refuse_if_any(len(self._runs))
        members = [self._runs[old.name].member if old.name in self._runs else old for old in self._sweep.members]
        if repeats := len(names) - len(set(names)):
            self._notes.append(f"Combinations that give the same spec are one run, which leaves out {repeats}.")
        return SweepPlan(
            self._earlier,
            dataclasses.replace(self._sweep, members=members),
            [self._runs[name] for name in names if name in self._runs],
            self._notes,
            self._warnings.lines(len(self._runs)),
        )

    def _find_members(self) -> list[str]:
        request, self._wanted = self._request, dict[str, Wanted]()
        self._entries: dict[str, Entry] = {}
        spec_file = layers.find_spec(request.spec)
        if not spec_file and (named := Sweep.find(request.spec)):
            if request.fixed or any(entry.overrides for entry in request.entries) or request.directory:
                advice = f"To add runs, name the spec: `staffel sweep {named.spec_file} key=a,b --dir {named.path}`."
                raise InputError(f"A sweep's directory continues its runs as they are. {advice}")
            self._earlier: Sweep | None = named
            self._sweep = named
            return [member.name for member in named.members]
        if not spec_file:
            bundled = join_with_or(layers.bundled_specs())
            raise InputError(f"{request.spec} is neither a spec file nor a sweep. Bundled specs: {bundled}.")
        path = _directory(request)
        self._earlier = Sweep.open(path) if Sweep.is_at(path) else None
        if not self._earlier and not any(entry.overrides or entry.name for entry in request.entries):
            raise InputError("Nothing is varied. Give a key several values, as in optim.lr=1e-3,3e-3, or use --runs.")
        sweep = dataclasses.replace(self._earlier or Sweep(path), spec_file=str(spec_file.absolute()))
        self._sweep, wanted = match(sweep, request.entries, request.fixed, dry_run=request.dry_run)
        for each, entry in zip(wanted, request.entries, strict=True):
            self._wanted.setdefault(each.member.name, each)
            self._entries.setdefault(each.member.name, entry)
        return [each.member.name for each in wanted]

    def _propose_all(self, names: Sequence[str]) -> None:
        self._validation_samples = self._common_validation_samples()
        members = {member.name: member for member in self._sweep.members}
        for name in names:
            try:
                if planned := self._plan_run(members[name]):
                    self._runs[name] = planned
                    self._warnings.add(name, cautions(planned.proposal) if planned.proposal else ())
            except InputError as error:
                self._errors.add_error(name, placed(error, self._entries.get(name, Entry([]))))

    def _plan_run(self, member: Member) -> PlannedRun | None:
        run, wanted = self._sweep.run(member), self._wanted.get(member.name)
        last = run.last_submission()
        if not last and not wanted:
            advice = "The command that made the sweep writes it."
            self._warnings.add(member.name, [f"A run of the sweep does not exist, and is left out. {advice}"])
            return None
        if wanted and not last:
            return self._propose(member, Action.NEW, wanted, wanted.keys.values)
        assert last is not None
        status, turn = query_status(last), Turn.newest(run)
        is_waiting = awaits_turn(last) and not status.job_id and not run.stop_file.exists()
        if status.state == "finished":
            return PlannedRun(member, run, Action.FINISHED)
        changes = self._changes(wanted, turn, last) if wanted and turn else {}
        if status.state in ACTIVE_STATES and not is_waiting:
            self._warnings.add(member.name, [f"A run with a job does not get {text}." for text in changes.values()])
            return PlannedRun(member, run, Action(status.state))
        if changes and _has_own_changes(run):
            kept = "A run that `submit` has changed keeps its own spec, and does not get {}. Use `submit` for that."
            self._warnings.add(member.name, map(kept.format, changes.values()))
        elif wanted and changes:
            self._warnings.add(member.name, [f"Unfinished runs go on with {text}." for text in changes.values()])
            return self._propose(member, Action.CONTINUE, wanted, wanted.keys.values)
        if is_waiting and last.is_ours and not copies.has_moved(last) and not copies.is_copy(last):
            return PlannedRun(member, run, Action.WAITING, turn=turn)
        return self._propose(member, Action.CONTINUE, None, turn.keys if turn else {})

    def _changes(self, wanted: Wanted, turn: Turn, last: Submission) -> dict[str, str]:
        """Describe the keys that the command gives another value than the sweep's last one did."""
        changes = wanted.keys.changes_since(turn.keys)
        if not wanted.keys.secret_keys:
            return changes
        overrides = [*wanted.overrides, *self._own_overrides(wanted)]
        spec = spec_keys.load(self._sweep.spec_file, overrides, Findings(dry_run=self._request.dry_run))
        return changes | spec_keys.changed_secrets(spec, wanted.keys, last)

    def _propose(self, member: Member, action: Action, wanted: Wanted | None, keys: dict[str, object]) -> PlannedRun:
        """Check a run, from the sweep's file if it is `wanted` so, and otherwise from its own stored spec."""
        request, run = self._request, self._sweep.run(member)
        options = SubmitOptions(update=True, assume_fits=request.assume_fits, assume_ended=request.assume_ended)
        target = self._sweep.spec_file if wanted else str(run.path)
        overrides = [*wanted.overrides, *self._own_overrides(wanted)] if wanted else []
        with self._listener.progress("restoring") as report:
            temp_dir = self._temp_dir_for(member, wanted)
            proposal = propose(target, overrides, options, temp_dir, dry_run=request.dry_run, report=report)
        if status := proposal.status_if_no_job_needed:
            return PlannedRun(member, run, Action(status.state))
        branch_step = None if run.last_attempt() else member.branch_step
        return PlannedRun(member, run, action, proposal, Turn(keys, _gpu_hours(proposal, branch_step)))

    def _own_overrides(self, wanted: Wanted) -> list[str]:
        """Return what the sweep sets itself. The archive, the jobs and the trackers all go by the run's name."""
        spec, sweep = wanted.keys.spec, self._sweep
        own: dict[str, object] = {
            "name": f"{sweep.name}-{wanted.member.name}",
            "run_dir": sweep.run(wanted.member).path,
        }
        if spec.wandb.project and not spec.wandb.group:
            own["wandb.group"] = sweep.name
        samples = self._validation_samples
        if samples and isinstance(spec, Spec) and not spec.validation.samples and spec.validation_samples != samples:
            own["validation.samples"] = samples
        return as_overrides(own)

    def _common_validation_samples(self) -> int | None:
        """Return how many samples all runs validate on. By default, that would follow from each run's batch size."""
        specs = [wanted.keys.spec for wanted in self._wanted.values() if isinstance(wanted.keys.spec, Spec)]
        if not specs or any(key.startswith("validation") for key in self._sweep.swept_keys):
            return None
        for member in self._sweep.members:
            if (last := self._sweep.run(member).last_submission()) and last.launch_spec().uses_trainer:
                return last.spec().validation_samples
        return max(spec.validation_samples for spec in specs)

    def _temp_dir_for(self, member: Member, wanted: Wanted | None) -> Path:
        """Return where a submit makes its token files. New runs with the same data share it, and so the work."""
        sources = member.name
        if wanted and isinstance(spec := wanted.keys.spec, Spec) and not self._sweep.run(member).exists():
            paths = [dataset.paths for dataset in (*spec.data.sets, *spec.validation.sets)]
            sources = repr([paths, spec.init_from, *map(wanted.keys.values.get, _DATA_KEYS)])
        path = self._temp_dirs.setdefault(sources, self._temp_dir / str(len(self._temp_dirs)))
        path.mkdir(exist_ok=True)
        return path

    def _share_trunks(self) -> None:
        new = {name: run.proposal for name, run in self._runs.items() if run.proposal and run.action is Action.NEW}
        if not new:
            return
        # A run that was deleted, or never written, is new again. It must not branch from a run that waits for it.
        waiting = set(new)
        for member in sorted(self._sweep.members, key=lambda member: member.branch_step or 0):
            if member.parent in waiting and not committed.newest(self._sweep.run(member)):
                waiting.add(member.name)
        others = [old for old in self._sweep.members if old.name not in waiting and self._sweep.run(old).exists()]
        sharing = plan_branches(
            {name: proposal.planner for name, proposal in new.items()},
            {member.name: self._sweep.run(member) for member in others},
            {member.name: member.branch_step for member in others if member.branch_step},
        )
        self._notes += sharing.notes
        for name, point in sharing.branches.items():
            planned = self._runs[name]
            assert planned.turn is not None
            self._runs[name] = dataclasses.replace(
                planned,
                member=dataclasses.replace(planned.member, parent=point.parent, branch_step=point.step),
                turn=Turn(planned.turn.keys, _gpu_hours(new[name], point.step)),
                saved_steps=point.saved_steps,
                gpu_hours_alone=planned.gpu_hours,
            )

    def _check_branch_points(self) -> None:
        """Warn of the waiting branches that no longer get their steps from their parent, and count those steps."""
        for name, planned in self._runs.items():
            member, turn, run = planned.member, planned.turn, planned.run
            if not (turn and member.parent and member.branch_step) or planned.action is Action.NEW:
                continue
            saved = committed.newest(run)
            if run.last_attempt() or (saved and saved.step >= member.branch_step):
                continue
            branch = _next_recipe(planned) or Recipe.of(run.require_submission())
            parents_next = _next_recipe(self._runs.get(member.parent))
            step = expected_start(branch, member.branch_step, self._sweep.run(member.parent), parents_next)
            if step < member.branch_step:
                cause = f"{member.parent} is gone, has lost the branch point, or no longer has its branches' spec."
                self._warnings.add(name, [f"{cause} Branches therefore train steps again that they were to share."])
                proposal = planned.proposal or self._propose(member, planned.action, None, turn.keys).proposal
                hours = _gpu_hours(proposal, step) if proposal else None
                self._runs[name] = dataclasses.replace(planned, turn=Turn(turn.keys, hours))

    def _choose_cap(self) -> None:
        spec = next((planned.spec for planned in self._runs.values()), None)
        default = 1
        if spec and spec.on_slurm:
            default = DEFAULT_MAX_JOBS if spec.site.nodes_can_submit else len(self._sweep.members)
        earlier = self._earlier.max_jobs if self._earlier else None
        self._sweep = dataclasses.replace(self._sweep, max_jobs=self._request.max_jobs or earlier or default)

    def _check_together(self) -> None:
        """Check what only shows among several runs, and ask Slurm once about each kind of job."""
        pending = {name: planned for name, planned in self._runs.items() if planned.action is not Action.FINISHED}
        proposals = {name: planned.proposal for name, planned in pending.items() if planned.proposal}
        check_among_runs(self._sweep, proposals, self._errors, self._warnings)
        has_branches = any(planned.member.parent and planned.turn for planned in pending.values())
        site = next((planned.spec.site for planned in pending.values() if planned.spec.on_slurm), None)
        must_stay = site and not site.nodes_can_submit and (has_branches or len(pending) > self._sweep.max_jobs)
        if site and must_stay and not self._request.stays:
            raise InputError(
                f"The jobs of {site.name} cannot call sbatch, so they cannot start the runs that wait. Add --wait and "
                f"keep the command alive, or queue all at once with --max-jobs {len(pending)} --no-trunks."
            )
        refusals: dict[str, InputError | None] = {}
        for name, proposal in proposals.items() if not self._request.dry_run else ():
            kind = repr([option for option in proposal.sbatch_options.items() if option[0] not in _OWN_SBATCH_OPTIONS])
            if kind not in refusals:
                refusals[kind] = _slurms_refusal(proposal)
            if refusal := refusals[kind]:
                self._errors.add_error(name, refusal)


def _directory(request: SweepRequest) -> Path:
    if request.directory is None:
        findings = Findings(dry_run=True)
        run_dir = spec_keys.load(request.spec, request.fixed, findings).run_dir
        if not findings.is_usable("run_dir"):
            findings.errors.append("Without a run_dir the sweep has no place. Name one with --dir.")
            findings.refuse_if_errors()
    path = Path(os.path.realpath(request.directory or f"{os.path.realpath(run_dir)}.sweep"))
    if run := next((Run(place) for place in (path, *path.parents) if Run(place).exists()), None):
        raise InputError(f"{run.path} is a run, and a sweep needs a directory outside it. Use another --dir.")
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file, and a sweep needs a directory. Use another --dir.")
    return path


def _has_own_changes(run: Run) -> bool:
    """Whether a user has submitted the run with changes, which the sweep's spec file would undo."""
    submitted = run.state().all(events.Submitted)
    changed = (run.submission(event.submission) for event in submitted if event.changes and event.submission)
    return any(not submission.has(TURN_FILE) and not submission.is_withdrawn for submission in changed)


def _next_recipe(planned: PlannedRun | None) -> Recipe | None:
    """Return what the run will train if this command gives it a new submission."""
    planner = planned.proposal.planner if planned and planned.proposal else None
    return Recipe(planner.spec, planner.datasets) if isinstance(planner, MegatronPlanner) else None


def _gpu_hours(proposal: Proposal, branch_step: int | None) -> float | None:
    """Return the plan's GPU hours for the steps that the run has left."""
    planner = proposal.planner
    if not isinstance(planner, MegatronPlanner) or not (plan := planner.plan):
        return None
    done_steps = max(planner.resume_step or 0, branch_step or 0)
    return plan.gpu_hours * max(0, 1 - plan.seconds_for(done_steps, 0) / DAY / plan.days)


def _slurms_refusal(proposal: Proposal) -> InputError | None:
    try:
        scheduler_for(proposal.spec).check_script(proposal.script)
    except InputError as refusal:
        return refusal
    return None
