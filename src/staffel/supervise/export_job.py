"""A side job's export: `python export_job.py SUBMISSION STEP VARIABLES CONVERTER...`, on the host.

The converter runs as a rank would, in the container if there is one, and only it gets the ranks' VARIABLES.
"""

import json
import os
import subprocess
import sys
from pathlib import Path


def main(path: str, step: str, variables: str, *converter: str) -> int:
    from staffel.run.directory import Submission
    from staffel.supervise.exports import carry_out, outstanding

    submission = Submission(Path(path))
    environment = os.environ | json.loads(variables)
    for due in (each for each in outstanding(submission) if each.step == int(step)):
        command = [*converter, str(submission.run.path), step, str(due.target), "--overwrite"]

        def convert(command: list[str] = command) -> bool:
            done = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, errors="replace")
            if done.returncode:
                print(done.stderr)
                reason = "".join(done.stderr.strip().splitlines()[-1:]) or f"It ended with status {done.returncode}."
                submission.warn(f"Step {step} was not exported. {reason} `staffel export --pending` tries again.")
            return not done.returncode

        return int(not carry_out(due, convert))
    return 0


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[2])
    sys.exit(main(*sys.argv[1:]))
