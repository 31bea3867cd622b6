"""Keeps the requests of `staffel save`, as one empty file each. A request stays until its checkpoint is committed."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass

from staffel.run.directory import Run


@dataclass(frozen=True)
class SaveRequest:
    step: int  # The save is due once this step is done.
    keep: bool

    @property
    def name(self) -> str:
        return f"{'keep' if self.keep else 'save'}-{self.step}"

    def create(self, run: Run) -> None:
        run.save_requests.mkdir(exist_ok=True)
        (run.save_requests / self.name).touch()

    def close(self, run: Run) -> None:
        with suppress(FileNotFoundError):
            (run.save_requests / self.name).unlink()


def open_requests(run: Run) -> list[SaveRequest]:
    try:
        names = os.listdir(run.save_requests)  # noqa: PTH208
    except OSError:
        return []
    matches = filter(None, (re.fullmatch(r"(keep|save)-([0-9]+)", name) for name in sorted(names)))
    return [SaveRequest(int(match[2]), match[1] == "keep") for match in matches]
