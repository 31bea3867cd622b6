import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import events, series, staffel, staffel_json

from staffel.run.checkpoints import committed, retention
from staffel.run.checkpoints.retention import Entry, Retention, RetentionRules
from staffel.run.checkpoints.save_requests import SaveRequest, open_requests
from staffel.run.directory import Attempt, Run
from staffel.run.events import Archived

ENTRIES = st.lists(st.builds(Entry, st.integers(1, 60), st.booleans(), st.booleans()), unique_by=lambda it: it.step)


@given(
    ENTRIES,
    st.builds(RetentionRules, st.integers(1, 4), st.integers(0, 3), st.integers(0, 20)),
    st.sets(st.integers(1, 60)),
)
def test_nothing_that_is_needed_is_deleted_or_thinned(entries, rules, held):
    deleted, thinned = rules.to_delete(entries, held), rules.to_thin(entries, held)
    steps = sorted(each.step for each in entries)
    whole = set(steps) - deleted - thinned
    assert whole >= {*steps[-rules.keep_last :], *(held & set(steps))}
    assert not deleted & {each.step for each in entries if each.permanent}
    assert not thinned & {each.step for each in entries if each.marked}
    for spike in range(max(steps, default=0) + 1, 90):
        before_the_skipped = {step for step in steps if step <= spike - rules.rollback_steps}
        assert not before_the_skipped or before_the_skipped & whole


@pytest.fixture(scope="module")
def kept(lab):
    submission = lab.freeze(
        lab.spec,
        f"run_dir={lab.new_run_dir()}",
        "checkpoint={every_steps: 1, keep_last: 1, keep_every: 2, keep_whole: 2}",
    )
    for step in (3, 4):
        assert staffel_json("save", submission.run.path, "--step", step)["step"] is None
    return lab.supervise(submission)


@pytest.mark.slow
def test_old_permanent_checkpoints_are_thinned_and_marked_ones_stay_whole(lab, kept):
    found = {each.step: each for each in committed.with_weights(kept)}
    assert {step: each.is_thinned for step, each in found.items()} == {2: 1, 3: 0, 4: 0, 6: 1, 8: 0, 10: 0}
    sizes = {step: sum(file.stat().st_size for file in each.path.glob("*.distcp")) for step, each in found.items()}
    assert sizes[2] < sizes[8] / 3
    assert not any(each.manifest.damage(each.path, each.manifest.files, checksums=True) for each in found.values())
    assert [each.step for each in committed.resumable(kept)] == [10, 8, 4, 3]
    assert not open_requests(kept)
    assert series(kept) == series(lab.reference())


@pytest.mark.slow
def test_a_checkpoint_is_thinned_only_once_the_archive_has_it(kept, tmp_path, monkeypatch):
    run = Run(shutil.copytree(kept.path, tmp_path / "run", symlinks=True))
    attempt, retention = Attempt(run.require_submission(), 1), Retention(run, RetentionRules(keep_last=1, keep_whole=0))
    committed.draft_path(attempt, 0).parent.mkdir()
    run.record(Archived(step=8, saved_by=0))
    run.record(Archived(step=8, saved_by=1, archive="/an/earlier/one"))
    monkeypatch.setattr(committed, "archive_path", lambda _: tmp_path)
    retention.retire(attempt, has_archive=True)
    assert 8 in committed.whole_steps(run)
    run.record(Archived(step=8, saved_by=1, archive=str(tmp_path)))
    retention.retire(attempt, has_archive=True)
    assert committed.whole_steps(run) == {3, 4, 10}


@pytest.mark.slow
def test_a_checkpoint_that_is_marked_while_it_is_pruned_stays(lab, tmp_path, monkeypatch):
    run = Run(shutil.copytree(lab.reference().path, tmp_path / "run", symlinks=True))
    attempt, prune = Attempt(run.require_submission(), 1), retention._prune
    committed.draft_path(attempt, 0).parent.mkdir()
    monkeypatch.setattr(retention, "_prune", lambda *paths: staffel("save", run.path, "--step", 5) and prune(*paths))
    assert Retention(run, RetentionRules(keep_last=1)).retire(attempt, has_archive=False) == []
    assert committed.whole_steps(run) == {5, 10}
    assert [event["step"] for event in events(run, "marked")] == [5]


@pytest.mark.slow
def test_a_step_that_cannot_be_saved_any_more_is_refused(kept):
    assert "The nearest that have: 2, 3, 4, 6" in staffel("save", kept.path, "--step", 5, status=2).stderr
    assert "ends at step 10" in staffel("save", kept.path, "--step", 11, status=2).stderr
    assert staffel_json("save", kept.path)["step"] == 10
    assert SaveRequest(5, keep=True) not in open_requests(kept)
