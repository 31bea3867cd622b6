"""A job's uploader: `python -m staffel.tracking.uploader SUBMISSION TRACKER LEAVE_FILE`."""

import sys
import time
from pathlib import Path

from staffel.errors import StaffelError
from staffel.run.directory import Submission
from staffel.run.events import Warned
from staffel.supervise.tasks.uploads import WARNING_PREFIX
from staffel.tracking.feeds import Feed, tensorboard_feed, wandb_feed, wandb_place

_PAUSE_SECONDS = 0.2


def main(submission: Submission, tracker: str, leave_file: Path) -> None:
    if not (feed := _feed(submission, tracker)):
        return
    while not leave_file.exists():
        feed.look(_complain)
        time.sleep(_PAUSE_SECONDS)
    # A server that is known to be away is not worth the allocation's time.
    if not feed.is_failing:
        feed.finish()


def _feed(submission: Submission, tracker: str) -> Feed | None:
    if tracker == "tensorboard":
        return tensorboard_feed(submission, str(submission.spec().tensorboard.dir))
    if not (place := wandb_place(submission)):
        return None
    return wandb_feed(submission, place, lambda message: submission.record(Warned(message=message)))


def _complain(message: str) -> None:
    print(f"{WARNING_PREFIX}{message}", flush=True)


if __name__ == "__main__":
    try:
        main(Submission.of_this_job(Path(sys.argv[1])), sys.argv[2], Path(sys.argv[3]))
    except StaffelError as error:
        _complain(str(error))
