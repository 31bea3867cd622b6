"""What all ranks agree on after a step, and what follows from it."""

from dataclasses import dataclass

from staffel.run.manifest import Form


@dataclass(frozen=True)
class Cues:
    stop: bool = False
    yields: bool = False  # A changed submission waits to take over.
    is_late: bool = False
    by_signal: bool = False
    save: bool = False
    keep: bool = False  # That save is to be permanent.

    @property
    def ending(self) -> str | None:
        if self.stop:
            return "stopped"
        return "paused" if self.is_late or self.by_signal else "yielded" if self.yields else None

    def form(self, due: Form | None) -> Form | None:
        """Where time is short, even a permanent save that was asked for is a fast one."""
        if self.keep and not (self.is_late or self.by_signal):
            return "portable"
        return due or ("fast" if self.save else None)
