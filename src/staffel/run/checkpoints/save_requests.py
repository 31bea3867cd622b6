"""Keeps the requests of `staffel save` and of a sweep's branches, as one empty file each."""

import os
import re
from dataclasses import dataclass

from staffel.run.directory import Run


@dataclass(frozen=True)
class SaveRequest:
    step: int  # The save is due once this step is done.
    keep: bool
    # A request ends with its checkpoint's commit. A standing one stays, so a run that goes back saves that step again.
    is_standing: bool = False

    @property
    def name(self) -> str:
        return f"{'branch' if self.is_standing else 'keep' if self.keep else 'save'}-{self.step}"

    def is_due(self, step: int) -> bool:
        return self.step == step if self.is_standing else self.step <= step

    def create(self, run: Run) -> None:
        run.save_requests.mkdir(exist_ok=True)
        (run.save_requests / self.name).touch()

    def close(self, run: Run) -> None:
        if not self.is_standing:
            (run.save_requests / self.name).unlink(missing_ok=True)


def open_requests(run: Run) -> list[SaveRequest]:
    try:
        names = os.listdir(run.save_requests)  # noqa: PTH208
    except OSError:
        return []
    matches = filter(None, (re.fullmatch(r"(branch|keep|save)-([0-9]+)", name) for name in sorted(names)))
    return [SaveRequest(int(match[2]), match[1] != "save", match[1] == "branch") for match in matches]
