import json

import pytest

from staffel.run import events
from staffel.run.directory import Run
from staffel.run.scores import Score, append_scores, read_scores, scores_path
from staffel.storage.run_transfer import copy_journals

GOOD = {"step": 10, "task": "mine", "metric": "acc", "value": 0.5}


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


def echo(run, *lines):
    with scores_path(run).open("ab") as file:
        file.writelines((line if isinstance(line, bytes) else json.dumps(line).encode()) + b"\n" for line in lines)


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        (b'{"step": 10, "task": ', "not a JSON object"),
        (b"[1]", "not a JSON object"),
        (b'{"task": "\xff"}', "UTF-8"),
        (b"[" * 100_000, "not a JSON object"),
        (GOOD | {"value": None}, "`value` is missing"),
        (GOOD | {"value": float("nan")}, "`value` must be a finite number"),
        (GOOD | {"value": 10**400}, "`value` must be a finite number"),
        (GOOD | {"step": "10"}, "`step` must be a whole number"),
        (GOOD | {"step": True}, "`step` must be a whole number"),
        (GOOD | {"task": "a\x1b[2J"}, "`task` must be text"),
        (GOOD | {"stderr": -1}, "`stderr` must be"),
        (GOOD | {"num_fewshot": 5}, "should probably be `fewshot`"),
        (GOOD | {"average": [5, 20]}, "the last of the steps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_and_costs_no_other(run, line, fault):
    echo(run, GOOD, b"", line, GOOD | {"step": 20, "note": "mine"})
    found = read_scores(run)
    assert [score.step for score in found.entries] == [10, 20]
    (problem,) = found.problems
    assert problem.startswith("Line 3 of ")
    assert fault in problem


def test_a_torn_line_does_not_swallow_the_next_scores(run):
    scores_path(run).write_bytes(
        b'\xef\xbb\xbf{"step": 1, "task": "a", "metric": "acc", "value": 0}\r\n{"step": 2, "ta'
    )
    append_scores(run, [Score(3, "a", "acc", 0.0, stderr=0.0)])
    assert [(score.step, score.value, score.stderr) for score in read_scores(run).entries] == [(1, 0, None), (3, 0, 0)]


def test_a_later_line_replaces_only_a_score_of_the_same_weights_and_settings(run):
    unlike = [{"fewshot": 5}, {"limit": 9}, {"chat_template": True}, {"version": "2"}, {"average": [5, 10]}]
    echo(run, GOOD, *(GOOD | each for each in unlike), GOOD | {"value": 0.75, "fewshot": 0.0})
    found = read_scores(run)
    assert [score.value for score in found.entries] == [0.75, *[0.5] * len(unlike)]
    assert [measure.label for measure in found.series()][:2] == ["mine/acc", "mine/acc (5-shot)"]
    assert [score.average for score in found.latest(averaged=True)] == [(5, 10)]


@pytest.mark.parametrize(
    "going_back",
    [
        (events.Rollback(step=25, to_step=10, skipped=[0, 1], detail=""), {"submission": 1, "attempt": 1}),
        (events.Resumed(step=10, kernels="", device="", read_bytes=0, seconds=0), {"submission": 1, "attempt": 2}),
        (events.Submitted(changes=[], from_step=10), {"submission": 2}),
    ],
    ids=["rollback", "damaged checkpoint", "--from-step"],
)
def test_scores_of_weights_that_were_given_up_never_pass_for_the_retrained_ones(run, going_back):
    for step in (10, 20):
        run.record(events.Saved(step=step, permanent=False, bytes=1), submission=1, attempt=1)
        append_scores(run, [Score(step, "own", "acc", 0.1, attempt=1)])
        echo(run, GOOD | {"step": step})
    append_scores(run, [Score(20, "own", "acc", 0.1, average=(10, 20), attempt=1)])
    assert len(read_scores(run).entries) == 5
    run.record(going_back[0], **going_back[1])
    found = read_scores(run)
    assert [score.step for score in found.entries] == [10, 10]
    assert "Add `attempt`" in found.problems[0]
    run.record(events.AttemptStarted(), submission=2, attempt=3)
    echo(run, GOOD | {"step": 20, "attempt": 3, "value": 0.9})
    assert read_scores(run).entries[-1].value == 0.9


def test_the_archive_and_a_run_that_has_lost_its_scores_each_end_up_with_all_of_them(tmp_path):
    run, archive = Run(tmp_path / "run"), Run(tmp_path / "archive")
    run.create(), archive.create()
    echo(run, GOOD, GOOD | {"step": 20})
    copy_journals(run, archive)
    scores_path(run).unlink()
    echo(run, GOOD | {"step": 30})
    for source, target in ((run, archive), (archive, run)):
        copy_journals(source, target)
        assert [score.step for score in read_scores(target).entries] == [10, 20, 30]
