"""A job's uploads to W&B and TensorBoard. Not built yet."""

from staffel.run.directory import Submission


class Tracker:
    def __init__(self, submission: Submission, rank_command: list[str]) -> None:
        self._submission, self._rank_command = submission, rank_command

    def start(self) -> None: ...

    def finish(self) -> None: ...
