"""The part of a spec that depends on the run's past."""

import dataclasses

from staffel.errors import InputError
from staffel.models.lr_schedule import chosen_decay_start, decay_start, learning_rate
from staffel.run.checkpoints.committed import Checkpoint
from staffel.spec import batch_ramp
from staffel.spec.schema.trainer import Curve, EarlierCurve, Optim, Spec
from staffel.spec.validation.recipe_rules import decay_fault


def inherit(spec: Spec, old: Spec | None, checkpoint: Checkpoint | None, live_step: int | None = None) -> None:
    """`old` is the spec that wrote `checkpoint`, which the run goes on from. In a new branch, both are the parent's.

    A running run goes on from later than its checkpoint: from about `live_step`, where it is now.
    """
    optim, (step, tokens) = spec.optim, _point_of_change(old, checkpoint, live_step)
    if old and step:
        if spec.train.tokens:
            # Earlier steps may have had another batch size.
            spec.train.steps = step + batch_ramp.steps_between(spec, tokens, spec.train.tokens)
        _check_order(optim, old.optim)
        turn = _new_turn(optim, old.optim)
        optim.earlier = _earlier_curves(optim, old.optim, step, turn)
        # Only a new decay gets a new end. Otherwise lengthening a run would raise its rate.
        _, standing = _without_called_off(optim, old.optim, step)
        optim.decay_steps = optim.decay_steps or (0 if turn else standing.decay_steps)
    elif old and _new_turn(optim, old.optim):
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
    """Whether a decay to 0 ends where the stored one does, and must stay so."""
    end = new.decay_steps
    if end != old.optim.decay_steps or learning_rate(old.optim, end) or not old.optim.lr or _new_turn(new, old.optim):
        return False
    # An earlier Staffel has stored the run with its last step at 0. If that is its only step, it has no rate to keep.
    is_stored_so = 1 < end <= old.train.steps
    # To lengthen a run that has used its decay up, the person has to choose a new schedule.
    is_used_up = step > 0 and step + 1 >= end
    return is_stored_so or is_used_up


def _point_of_change(old: Spec | None, checkpoint: Checkpoint | None, live_step: int | None) -> tuple[int, int]:
    """The step and the tokens after which a new spec applies."""
    step, tokens = (checkpoint.step, checkpoint.manifest.tokens) if checkpoint else (0, 0)
    if old and live_step and live_step > step:
        return live_step, tokens + batch_ramp.samples_in_next_steps(old, tokens, live_step - step) * old.model.seq
    return step, tokens


def _check_order(new: Optim, old: Optim) -> None:
    if new.decay_start and new.decay_start != old.decay_start and not chosen_decay_start(new):
        raise InputError(
            f"optim.decay_start={new.decay_start} lies before optim.rewarm_start={new.rewarm_start}, and would have no "
            "effect. Submit the cool-down with optim.rewarm_start=null, and the new warm-up after that."
        )


def _new_turn(new: Optim, old: Optim) -> int | None:
    """The first step at which a decay or a warm-up starts that `old` did not have."""
    pairs = ((new.rewarm_start, old.rewarm_start), (chosen_decay_start(new), old.decay_start))
    return min((ours for ours, theirs in pairs if ours and ours != theirs), default=None)


def _earlier_curves(new: Optim, old: Optim, step: int, turn: int | None) -> list[EarlierCurve]:
    """Up to a turn, the rate stays what it would have been, whatever shape and end the keys now name."""
    earlier, last = _without_called_off(new, old, step)
    peak = last.lr
    while turn and earlier and earlier[-1].until >= turn:
        last = earlier.pop()
    if turn:
        keys = {field.name: getattr(last, field.name) for field in dataclasses.fields(Curve)}
        earlier.append(EarlierCurve(**keys, until=turn))
    if new.lr == peak or not peak:
        return earlier
    # As in any run, another peak changes the rate at once. A new warm-up has a peak of its own.
    factor, peak_from = new.lr / peak, new.rewarm_start or 0
    return [
        dataclasses.replace(each, lr=each.lr * factor, min_lr=each.min_lr * factor) if each.until > peak_from else each
        for each in earlier
    ]


def _without_called_off(new: Optim, old: Optim, step: int) -> tuple[list[EarlierCurve], Curve]:
    """The old curves, less a decay or a warm-up that has not begun and that `new` moves or drops."""
    earlier, moves_decay = list(old.earlier), new.decay_start != old.decay_start
    last: Curve = old
    if moves_decay and earlier and earlier[-1].until == old.decay_start and earlier[-1].until >= step:
        last = earlier.pop()
    if new.rewarm_start != last.rewarm_start and (last.rewarm_start or 0) >= step:
        is_own_curve = earlier and earlier[-1].until == last.rewarm_start
        last = earlier.pop() if is_own_curve else dataclasses.replace(last, rewarm_start=None)
    if moves_decay and (last.schedule == "wsd" or chosen_decay_start(last)) and decay_start(last) >= step:
        last = dataclasses.replace(last, schedule="constant")
    return earlier, last
