"""Reads a trainer's step reports: how many there are, and whether their numbers have stopped being finite."""

import re
from dataclasses import dataclass

from staffel.supervise.diagnosis.logs.origins import Origin

_VALUE = r"""['"]?[ :=]{1,12}['"]?(?:tensor\()?(?:(?P<bad>[-+]?(?:nan|inf))(?![a-z_])|\d)"""
_LOSS = re.compile(rf"loss(?:/train(?:/total)?|_step)?{_VALUE}")
_GRADIENT_NORM = re.compile(rf"grad(?:ient)?[ _]norm{_VALUE}")
_LOSS_SCALE = re.compile(r"loss[ _]scale[ :=]{1,4}(\d{1,12})")
_STEP = re.compile(r"\b(?:step|iter|iteration|epoch|batch|update)s?\b|it/s|s/it")
_OTHER_LOSS = re.compile(r"(?:val|valid|validation|test|best|min|lowest)[ _/]$")
# Single steps with a gradient that is not finite are normal, because trainers skip them.
_MIN_BAD_NORMS = 3


@dataclass
class NonFiniteStreak:
    """One writer's consecutive reports of a loss or gradient norm that is NaN or infinite."""

    text: str  # The first report's line.
    column: int  # Where that line names the number.
    origin: Origin
    line: int
    reports: int = 0


class LossReports:
    def __init__(self) -> None:
        self.finite_losses = 0  # How many lines have reported a finite loss.
        self._bad_loss: NonFiniteStreak | None = None
        self._bad_norm: NonFiniteStreak | None = None

    def read_line(self, text: str, origin: Origin, line: int) -> None:
        lower = text.lower()
        if "loss" not in lower and "norm" not in lower:
            return
        loss, norm = _LOSS.search(lower), _GRADIENT_NORM.search(lower)
        if loss and not loss["bad"]:
            self.finite_losses += 1
        if loss and (loss["bad"] or self._bad_loss) and not _OTHER_LOSS.search(lower, 0, loss.start()):
            self._bad_loss = _extended(self._bad_loss, loss, NonFiniteStreak(text, loss.start(), origin, line))
        if norm and (norm["bad"] or self._bad_norm):
            self._bad_norm = _extended(self._bad_norm, norm, NonFiniteStreak(text, norm.start(), origin, line))

    def divergence(self) -> NonFiniteStreak | None:
        """Return the streak of NaN or infinite values that lasts to the log's end, if there is one."""
        if self._bad_norm and self._bad_norm.reports >= _MIN_BAD_NORMS:
            return self._bad_norm
        return self._bad_loss


def _extended(streak: NonFiniteStreak | None, match: re.Match[str], report: NonFiniteStreak) -> NonFiniteStreak | None:
    """Return the streak as it is after one more report."""
    if not match["bad"]:
        return None
    # fp16 overflows by design while its loss scale can still be lowered.
    scale = _LOSS_SCALE.search(match.string)
    is_scaling = match.re is _GRADIENT_NORM and scale is not None and int(scale[1]) > 1
    if is_scaling or not _STEP.search(match.string):
        return streak
    streak = streak or report
    streak.reports += report.origin == streak.origin
    return streak
