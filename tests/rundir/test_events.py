"""Typed events keep their stored form, and the run's state is what they say."""

import dataclasses
import json
import tarfile

import pytest
from support import ROOT

from staffel.errors import StorageError
from staffel.run import events
from staffel.run.directory import Attempt, Run
from staffel.run.files.journal import parsed_once


@pytest.fixture
def run(tmp_path):
    made = Run(tmp_path / "run")
    made.create()
    return made


def rebuilt(event):
    return type(event)(**{field.name: getattr(event, field.name) for field in dataclasses.fields(event)})


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_every_event_of_a_kept_run_is_known_and_is_stored_again_as_it_was(name, run):
    with tarfile.open(ROOT / f"tests/compatibility/{name}.tar.xz") as archive:
        member = next(member for member in archive if member.name.endswith("events.jsonl"))
        run.events.path.write_bytes(archive.extractfile(member).read())
    stored = [json.loads(line) for line in run.events.path.read_text().splitlines()]
    expected = [{key: value for key, value in record.items() if key != "form"} for record in stored]
    assert len(stored) > 5
    assert [events.encode(rebuilt(event)) for event in run.state().events] == expected


def test_the_recorder_adds_only_what_it_knows(run):
    run.record(events.Archived(step=5, saved_by=1, archive="/a"))
    run.submission(2).record(events.Ended(state="stopped", cause=None, detail=None))
    Attempt(run.submission(2), 3).record(events.Staged(to="scratch", bytes=7, seconds=1.5))
    assert [{**record, "time": record["time"] > 1e9} for record in run.events.read()] == [
        {"time": True, "event": "archived", "step": 5, "saved_by": 1, "archive": "/a"},
        {"time": True, "event": "ended", "submission": 2, "state": "stopped", "cause": None, "detail": None},
        {"time": True, "event": "staged", "submission": 2, "attempt": 3, "to": "scratch", "bytes": 7, "seconds": 1.5},
    ]


def test_an_event_is_frozen_and_takes_exactly_its_fields():
    with pytest.raises(dataclasses.FrozenInstanceError):
        events.Left(job_id="1").job_id = "2"
    with pytest.raises(TypeError, match="job, job_id"):
        events.Left(job="1")


def test_unknown_kinds_and_fields_are_kept(run):
    run.events.append({"time": 1, "event": "comet", "submission": 1, "tail_km": 7})
    run.events.append({"time": 2, "event": "left", "submission": 1, "job_id": "4", "mood": "calm"})
    comet, left = run.submission(1).state().events
    assert (type(comet), comet.kind, comet.details()) == (events.Event, "comet", {"tail_km": 7})
    assert (left.job_id, left.details()["mood"]) == ("4", "calm")


@pytest.mark.parametrize(
    ("fields", "name", "fault"),
    [({}, "changes", "is missing"), ({"changes": [1]}, "changes", "has the"), ({"user": 7}, "user", "has the wrong")],
)
def test_a_damaged_field_is_named_with_its_line_only_when_it_is_read(run, fields, name, fault):
    run.events.path.write_text('torn\n{"time": 1, "event": "comet"}\n')
    run.events.append({"time": 2, "event": "submitted", "from_step": 5, **fields})
    submitted = run.state().last(events.Submitted)
    assert submitted.from_step == 5
    with pytest.raises(StorageError, match=f"events.jsonl is damaged in line 3, in `submitted`: {name} {fault}.*Mend"):
        getattr(submitted, name)


def test_a_damaged_metric_or_submission_file_is_named(run):
    run.metrics.append({"step": 4, "attempt": 1, "loss": "low"})
    with pytest.raises(StorageError, match=r"metrics\.jsonl is damaged in line 1, in step 4: loss has the wrong type"):
        run.metric_history().recent()[0]["loss"]
    (submission := run.submission(1)).path.mkdir()
    submission.write("data", [{"name": "web", "shards": [{"file": {}}]}])
    with pytest.raises(StorageError, match=r"data\.json is damaged: \[\]\.shards\[\]\.file\.prefix is missing\. Put"):
        submission.read("data")
    submission.write("spec", {"name": "a", "model": {}, "train": {}, "site": {}, "job": {"nodes": "two"}})
    with pytest.raises(StorageError, match=r"spec\.json is damaged: job\.nodes has the wrong type"):
        submission.launch_spec()


def test_a_job_lets_go_of_one_submission_and_a_job_that_left_is_no_predecessor(run):
    first, second = run.submission(1), run.submission(2)
    for job_id in "123":
        first.record(events.Queued(job_id=job_id, after=[]))
    first.record(events.Left(job_id="2"))
    first.record(events.Released(job_id="1"))
    second.record(events.Inherited(job_id="1", how="next-job"))
    assert (first.state().job_ids, first.state().job_before("3")) == (["1", "3"], "1")
    assert [first.state().has_let_go(job_id) for job_id in "123"] == [True, True, False]
    assert not second.state().has_let_go("1")


def test_a_state_stays_as_it_was_read_and_the_next_one_sees_a_replaced_file(run):
    run.record(events.HandedIn())
    with parsed_once():
        before = run.state()
        assert run.state() is before
        run.record(events.TookEffect())
        assert (len(before.events), len(run.state().events)) == (1, 2)
        run.events.path.write_text('{"time": 1, "event": "stop_requested"}\n' * 3)
        assert [event.kind for event in run.state().events] == ["stop_requested"] * 3


@pytest.mark.parametrize("number", [None, "2"])
def test_a_foreign_line_belongs_to_no_submission_and_no_attempt(run, number):
    run.submission(2).record(events.StopRequested())
    run.events.append({"time": 1, "event": "note", "submission": number, "attempt": number})
    assert [event.kind for event in run.submission(2).state().events] == ["stop_requested"]
    assert run.state().attempts == set()
