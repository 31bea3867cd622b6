"""What all ranks agree on after a step. Each flag is set if any rank has raised it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cues:
    stop: bool = False
    yields: bool = False  # A changed submission waits to take over.
    is_late: bool = False
    by_signal: bool = False
    save: bool = False
    is_writing: bool = False  # The files of the save under way are not all written yet.
    compares_speeds: bool = False  # It is time to look for slow ranks.

    @property
    def ending(self) -> str | None:
        if self.stop:
            return "stopped"
        return "paused" if self.is_late or self.by_signal else "yielded" if self.yields else None
