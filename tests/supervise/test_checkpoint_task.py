"""The life cycle that archiving, exporting and uploading share."""

import threading
import time
from types import SimpleNamespace

from support import wait_for

from staffel.errors import StorageError
from staffel.run.events import Ended, Left
from staffel.run.state import RunState
from staffel.supervise.tasks.checkpoint_task import CheckpointTask


class Toy(CheckpointTask):
    poll_seconds = 0.01

    def __init__(self, *work, events=()):
        super().__init__(SimpleNamespace(launch_spec=lambda: None, state=lambda: RunState(events)))
        self.waiting, self.warnings = list(work), []

    def due(self):
        return self.waiting[:1]

    def run(self, work):
        self.waiting.remove(work)
        work()

    def warn(self, error):
        self.warnings.append(str(error))
        raise OSError("The disk is full, too.")

    def finish(self):
        self._poll_last_time(0.5)


def test_an_error_is_a_warning_and_the_task_goes_on():
    def fail():
        raise StorageError("No archive.")

    done = threading.Event()
    task = Toy(fail, done.set)
    task.start()
    assert done.wait(10)
    task.finish()
    assert task.warnings == ["No archive."]


def test_work_that_hangs_holds_up_neither_the_start_nor_the_exit():
    release, started = threading.Event(), time.monotonic()
    task = Toy(lambda: release.wait(30))
    task.start()
    wait_for(lambda: not task.waiting)
    task.finish()
    assert time.monotonic() - started < 15
    release.set()


def test_a_job_that_never_trained_catches_up_only_if_the_run_has_ended():
    for events, left in (([Left(job_id="1")], 1), ([Ended(state="finished", cause=None, detail=None)], 0)):
        task = Toy(lambda: None, events=events)
        task.finish()
        assert len(task.waiting) == left
