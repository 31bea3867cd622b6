"""A stand-in for Slurm's controller, which answers the commands that Staffel sends."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from staffel.errors import InputError, NoAnswerError


@dataclass
class Job:
    id: str
    script: Path
    claim: str | None
    after: list[str]
    family: object  # The run that it was queued for, as the state machine knows it.
    state: str = "PENDING"
    is_told: bool = False  # Whether it has been sent TERM.
    actor: object = field(default=None, repr=False)

    @property
    def has_ended(self):
        return self.state not in ("PENDING", "RUNNING", "COMPLETING")


class Controller:
    def __init__(self):
        self.jobs = {}

    def ready(self):
        waiting = [job for job in self.jobs.values() if job.state == "PENDING"]
        return [job for job in waiting if all(self.jobs[id_].has_ended for id_ in job.after)]

    def cancel(self, job):
        if job.state == "RUNNING":
            job.state = "COMPLETING"
        elif job.state == "PENDING":
            job.state = "CANCELLED"

    def answer(self, command, claim, family, mishap):
        """Return the command's output, or the error that it amounts to. `mishap` is None, "refusal" or "silence"."""
        program, *words = command
        if program == "sbatch" and "--test-only" not in words and mishap == "refusal":
            return InputError("Slurm refuses: QOSMaxSubmitJobPerUserLimit")
        if program == "sacct":
            return InputError("There is no sacct on this machine.")
        output = getattr(self, f"_{program}")(words, claim, family)
        return NoAnswerError("Slurm's controller did not answer.") if mishap == "silence" else output

    def _sbatch(self, words, claim, family):
        if "--test-only" in words:
            return ""
        if not (script := Path(words[-1])).exists():
            return InputError("Slurm refuses: Unable to open file")
        after = [id_ for word in words if word.startswith("--dependency") for id_ in re.findall(r"\d+", word)]
        job = Job(str(len(self.jobs) + 1), script, claim, after, family)
        self.jobs[job.id] = job
        return job.id

    def _squeue(self, words, *_):
        form = words[words.index("-o" if "-o" in words else "-O") + 1]
        jobs = [self.jobs[word[7:]] for word in words if word.startswith("--jobs=")] or self.jobs.values()
        rows = {
            "%i|%T|%r|%S|%o": lambda job: f"{job.id}|{job.state}|None|N/A|{job.script}",
            "%i|%E": lambda job: f"{job.id}|{':'.join(job.after)}",
            "State:|,PreemptTime:|,Reason:|": lambda job: f"{job.state}|N/A|None|",
            "%L": lambda _: "10:00:00",
            "%N": lambda _: "",
        }
        return "\n".join(map(rows[form], jobs))

    def _scancel(self, words, *_):
        if (job := self.jobs[words[-1]]).state == "PENDING" or "--state=PENDING" not in words:
            self.cancel(job)
        return ""

    def _scontrol(self, words, *_):
        if words[-1].startswith("Dependency="):
            self.jobs[words[1].removeprefix("JobId=")].after = re.findall(r"\d+", words[-1])
        return ""
