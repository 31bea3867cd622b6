"""A job's exports of permanent checkpoints. Not built yet."""

from staffel.run.directory import Submission


class Exporter:
    def __init__(self, submission: Submission, rank_command: list[str]) -> None:
        self._submission, self._rank_command = submission, rank_command

    def start(self) -> None: ...

    def finish(self) -> None: ...
