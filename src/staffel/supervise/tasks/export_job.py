"""Exports one checkpoint in a side job: `python export_job.py SUBMISSION STEP VARIABLES CONVERTER...`, on the host.

The converter runs as a rank would, in the container if there is one, and only the converter gets VARIABLES.
"""

import json
import os
import subprocess
import sys
from pathlib import Path


def main(path: str, step: str, variables: str, *converter: str) -> int:
    from staffel.errors import RunGoneError
    from staffel.run.directory import Submission
    from staffel.supervise.tasks.exports import pending_exports, run_export

    submission = Submission.of_this_job(Path(path))
    try:
        submission.run.check_claim()
    except RunGoneError as error:
        sys.exit(str(error))
    if not (due := next((export for export in pending_exports(submission) if export.step == int(step)), None)):
        return 0

    def convert() -> bool:
        command = [*converter, str(submission.run.path), step, str(due.target), "--overwrite"]
        environment = os.environ | json.loads(variables)
        done = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, errors="replace")
        if done.returncode:
            print(done.stderr)
            reason = "".join(done.stderr.strip().splitlines()[-1:]) or f"It ended with status {done.returncode}."
            submission.warn(f"Step {step} was not exported. {reason} `staffel export RUN --pending` tries again.")
        return not done.returncode

    return int(not run_export(due, convert))


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[3])
    sys.exit(main(*sys.argv[1:]))
