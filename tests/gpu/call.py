"""What one call of `tests/gpu/run` shares with its checks' processes: its settings, its folders and its report."""

import dataclasses
import json
import os
import textwrap
from pathlib import Path

_VARIABLE = "GPU_CHECKS_CALL"


@dataclasses.dataclass(frozen=True)
class Call:
    on_gpu: bool
    overrides: list[str]  # From the command line, for the runs of Teuken.
    scratch: Path  # Deleted when the call ends.
    out: Path  # Left for the caller.

    @classmethod
    def inherited(cls) -> "Call":
        on_gpu, overrides, scratch, out = json.loads(os.environ[_VARIABLE])
        return cls(on_gpu, overrides, Path(scratch), Path(out))

    def as_variables(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(dataclasses.astuple(self), default=str)}

    @property
    def runs(self) -> Path:
        return self.scratch / "runs"

    def report(self, verdict: str, check: str, text: str) -> None:
        head = f"{verdict:5}{check:13}"
        self.say(head + textwrap.indent(text, " " * len(head)).lstrip())

    def say(self, text: str) -> None:
        print(text, flush=True)
        with (self.out / "report.txt").open("a") as report:
            print(text, file=report)
