"""Computes the checksums of large token files during training, in a process that runs this module."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from staffel.data.corpus.datasets import Dataset, checksum_guards, open_datasets
from staffel.errors import StorageError, explained
from staffel.run.directory import Submission
from staffel.system.processes import die_with_parent


def start(submission: Submission, datasets: Sequence[Dataset]) -> "subprocess.Popen[bytes] | None":
    """Start the process if a file lacks checksums. A thread would compete with the training for Python's GIL."""
    is_needed = any(guard.original.checksums is None for guard in checksum_guards(datasets))
    if not is_needed or submission.is_check or submission.is_bench:
        return None
    return subprocess.Popen([sys.executable, "-m", __name__, str(submission.path)], stdin=subprocess.DEVNULL)


def main(submission: Submission) -> None:
    die_with_parent()
    os.nice(19)
    failures = []
    for guard in checksum_guards(open_datasets(submission)):
        try:
            guard.compute_checksums()
        except (StorageError, OSError) as error:
            failures.append(explained(error))
    if failures:
        print(f"warning: some token files have no checksums yet. {failures[0]}")


if __name__ == "__main__":
    main(Submission(Path(sys.argv[1])))
