"""Fits a spec's length and learning-rate schedule to the steps that the run has already trained."""

from dataclasses import fields, replace

from staffel.errors import InputError
from staffel.models.lr_schedule import chosen_decay_start, decay_start, learning_rate
from staffel.run.checkpoints.committed import Checkpoint
from staffel.spec import batch_ramp
from staffel.spec.schema.trainer import Curve, EarlierCurve, Optim, Spec
from staffel.spec.validation.recipe_rules import decay_fault


def inherit(spec: Spec, old: Spec | None, checkpoint: Checkpoint | None, live_step: int | None = None) -> None:
    """Fill in `train.steps`, `optim.decay_steps` and `optim.earlier` for a run that goes on from `checkpoint`.

    `old` is the spec that wrote it. In a new branch, both are the parent's. A live run goes on from about `live_step`.
    """
    optim, (step, tokens) = spec.optim, _point_of_change(old, checkpoint, live_step)
    if old and step:
        if spec.train.tokens:
            # Earlier steps may have had another batch size.
            spec.train.steps = step + batch_ramp.steps_between(spec, tokens, spec.train.tokens)
        _check_decay_follows_rewarm(optim, old.optim)
        phase_start = _new_phase_start(optim, old.optim)
        optim.earlier = _earlier_curves(optim, old.optim, step, phase_start)
        # Only a new decay gets a new end. Otherwise lengthening a run would raise its learning rate.
        _, current = _without_cancelled(optim, old.optim, step)
        optim.decay_steps = optim.decay_steps or (0 if phase_start else current.decay_steps)
    elif old and _new_phase_start(optim, old.optim):
        optim.earlier = []
    optim.decay_steps = optim.decay_steps or spec.train.steps
    if fault := decay_fault(optim, optim.decay_steps):
        raise InputError(fault)
    if _wastes_last_step(spec) and not (old and _keeps_end(optim, old, step)):
        optim.decay_steps += 1


def _wastes_last_step(spec: Spec) -> bool:
    """Whether the decay reaches 0 in the run's last step. It then has to end one step later."""
    optim, steps = spec.optim, spec.train.steps
    return optim.lr > 0 and optim.decay_steps == steps and learning_rate(optim, steps) == 0


def _keeps_end(new: Optim, old: Spec, step: int) -> bool:
    """Whether a decay to 0 ends at the same step as the stored one, and that end must not move."""
    end, stored = new.decay_steps, old.optim
    if end != stored.decay_steps or learning_rate(stored, end) or not stored.lr or _new_phase_start(new, stored):
        return False
    # An earlier Staffel may have stored a learning rate of 0 for the last step. It stays, unless that is the only step.
    is_stored_at_zero = 1 < end <= old.train.steps
    # To lengthen a run that has used its decay up, the user has to choose a new schedule.
    is_used_up = step > 0 and step + 1 >= end
    return is_stored_at_zero or is_used_up


def _point_of_change(old: Spec | None, checkpoint: Checkpoint | None, live_step: int | None) -> tuple[int, int]:
    """Return the step and the tokens after which a new spec applies."""
    step, tokens = (checkpoint.step, checkpoint.manifest.tokens) if checkpoint else (0, 0)
    if old and live_step and live_step > step:
        return live_step, tokens + batch_ramp.samples_in_next_steps(old, tokens, live_step - step) * old.model.seq
    return step, tokens


def _check_decay_follows_rewarm(new: Optim, old: Optim) -> None:
    if new.decay_start and new.decay_start != old.decay_start and not chosen_decay_start(new):
        raise InputError(
            f"optim.decay_start={new.decay_start} lies before optim.rewarm_start={new.rewarm_start}, and would have no "
            "effect. Submit the cool-down with optim.rewarm_start=null, and the new warm-up after that."
        )


def _new_phase_start(new: Optim, old: Optim) -> int | None:
    """Return the first step at which a decay or a warm-up starts that `old` did not have."""
    pairs = ((new.rewarm_start, old.rewarm_start), (chosen_decay_start(new), old.decay_start))
    return min((step for step, old_step in pairs if step and step != old_step), default=None)


def _earlier_curves(new: Optim, old: Optim, step: int, phase_start: int | None) -> list[EarlierCurve]:
    """Return the schedules that keep the learning rate on its old path until `phase_start`, whatever `new` says."""
    earlier, last = _without_cancelled(new, old, step)
    peak = last.lr
    while phase_start and earlier and earlier[-1].until >= phase_start:
        last = earlier.pop()
    if phase_start:
        keys = {field.name: getattr(last, field.name) for field in fields(Curve)}
        earlier.append(EarlierCurve(**keys, until=phase_start))
    if new.lr == peak or not peak:
        return earlier
    # As in any run, another peak changes the learning rate at once. A new warm-up has a peak of its own.
    factor, peak_from = new.lr / peak, new.rewarm_start or 0
    return [
        replace(curve, lr=curve.lr * factor, min_lr=curve.min_lr * factor) if curve.until > peak_from else curve
        for curve in earlier
    ]


def _without_cancelled(new: Optim, old: Optim, step: int) -> tuple[list[EarlierCurve], Curve]:
    """Return the earlier schedules and the last, less a coming decay or warm-up that `new` moves or drops."""
    earlier, moves_decay = list(old.earlier), new.decay_start != old.decay_start
    last: Curve = old
    if moves_decay and earlier and earlier[-1].until == old.decay_start and earlier[-1].until >= step:
        last = earlier.pop()
    if new.rewarm_start != last.rewarm_start and (last.rewarm_start or 0) >= step:
        is_own_curve = earlier and earlier[-1].until == last.rewarm_start
        last = earlier.pop() if is_own_curve else replace(last, rewarm_start=None)
    if moves_decay and (last.schedule == "wsd" or chosen_decay_start(last)) and decay_start(last) >= step:
        last = replace(last, schedule="constant")
    return earlier, last
