"""Updates one tracker from within a job: `python -m staffel.tracking.uploader SUBMISSION TRACKER LEAVE_FILE`."""

import sys
import time
from pathlib import Path

from staffel.errors import StaffelError
from staffel.run.directory import Submission
from staffel.run.events import Warned
from staffel.supervise.tasks.uploads import WARNING_PREFIX
from staffel.tracking.tensorboard import TensorBoardTracker
from staffel.tracking.tracker import Tracker
from staffel.tracking.wandb_tracker import wandb_destination, wandb_tracker

_PAUSE_SECONDS = 0.2


def main(submission: Submission, tracker_name: str, leave_file: Path) -> None:
    tracker: Tracker
    if tracker_name == TensorBoardTracker.name:
        tracker = TensorBoardTracker(submission, str(submission.launch_spec().tensorboard.dir))
    elif destination := wandb_destination(submission):
        tracker = wandb_tracker(submission, destination, lambda message: submission.record(Warned(message=message)))
    else:
        return
    while not leave_file.exists():
        tracker.poll(_warn_supervisor)
        time.sleep(_PAUSE_SECONDS)
    # Skip the last upload to a server that is known to be unreachable, so that it wastes no allocation time.
    if not tracker.is_failing:
        tracker.finish()


def _warn_supervisor(message: str) -> None:
    print(f"{WARNING_PREFIX}{message}", flush=True)


if __name__ == "__main__":
    try:
        main(Submission.of_this_job(Path(sys.argv[1])), sys.argv[2], Path(sys.argv[3]))
    except StaffelError as error:
        _warn_supervisor(str(error))
