"""The rules for submitting to a run that exists."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from staffel.convert.init_from import Parent
from staffel.errors import InputError, NoAnswerError
from staffel.report.submission_status import ACTIVE_STATES, SubmissionStatus
from staffel.run.checkpoints import committed
from staffel.run.checkpoints.committed import Checkpoint
from staffel.run.directory import Run, Submission
from staffel.spec.changes import Change
from staffel.spec.findings import Findings
from staffel.spec.schema.keys import OnChange
from staffel.spec.schema.trainer import Spec


@dataclass(frozen=True)
class Consent:
    """What the person has allowed on the command line."""

    update: bool = False
    accept_changes: bool = False
    assume_ended: bool = False
    assume_fits: bool = False
    from_step: int | None = None
    update_code: bool = False
    branch: str | None = None


def starting_point(run: Run, last: Submission | None, from_step: int | None, findings: Findings) -> Checkpoint | None:
    if not last and not from_step:
        return None
    if from_step is None:
        choice = committed.choose_for_resume(run)
        findings.warnings += choice.warnings()
        return choice.checkpoint
    whole = {each.step: each for each in reversed(committed.resumable(run)) if not each.size_damage()}
    if from_step not in whole:
        raise InputError(f"Step {from_step} has no whole checkpoint. These do: {', '.join(map(str, whole)) or 'none'}.")
    return whole[from_step]


def check_standing(now: SubmissionStatus | None, consent: Consent) -> None:
    if now and now.state == "unknown" and not consent.assume_ended:
        raise NoAnswerError(
            f"Whether the run still has a job is unknown, so no second one is started. {now.detail} "
            "Try again later. If you know that its job is gone, add --assume-ended."
        )
    if now and now.state in ACTIVE_STATES and consent.from_step:
        raise InputError(
            f"The run is {now.state}. End it with `staffel stop --wait` before you go back, or use --branch."
        )


def branch_changes(parent: Parent, changes: Sequence[Change]) -> list[Change]:
    """A branch is there to differ, so it needs no consent."""
    own = [change for change in changes if change.key != "name" and not change.key.startswith("init_from.")]
    if fixed := [change for change in own if change.rule == OnChange.FIXED]:
        listing = "".join(f"\n  {change}" for change in fixed)
        raise InputError(f"A branch goes on from the checkpoint of {parent.run.path}, which does not allow:{listing}")
    return own


def check_consent(run: Run, changes: Sequence[Change], consent: Consent, *, is_amended: bool) -> None:
    rules = {change.rule for change in changes}
    missing = [] if consent.update or is_amended else ["--update"]
    if OnChange.TRAINING in rules and not consent.accept_changes:
        missing.append("--accept-changes")
    if OnChange.FIXED in rules:
        advice = "Its checkpoints do not allow this."
    elif changes and missing:
        advice = f"To go on with these changes, add {' '.join(missing)}."
        if "--update" in missing:
            # `submit NAME` lands here too, if NAME.yaml is at hand, and --update would undo the run's earlier changes.
            advice += f" To keep the run's own spec, use `submit {shlex.quote(str(run.path))} [key=value...]`."
    else:
        return
    listing = "\n".join(f"  {change}" for change in changes)
    advice += " For a new run, submit a spec file with another name (or run_dir, if it sets one)."
    raise InputError(f"The run in {run.path} was made from another spec:\n{listing}\n{advice}")


def check_resumable(spec: Spec, checkpoint: Checkpoint, live_step: int | None, findings: Findings) -> None:
    if spec.train.steps < (step := max(checkpoint.step, live_step or 0)):
        findings.error(
            ("train.steps", "train.tokens"),
            f"the run is at step {step}, past the new end at {spec.train.steps}. Lengthen it, or use --from-step.",
        )
