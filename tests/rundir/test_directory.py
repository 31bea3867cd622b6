from concurrent.futures import ThreadPoolExecutor

import pytest

from staffel.errors import InputError, SupersededError
from staffel.run import registry
from staffel.run.checkpoints import committed
from staffel.run.directory import Run
from staffel.system.atomic import write_json


@pytest.fixture
def run(tmp_path):
    made = Run(tmp_path / "run")
    made.create()
    return made


def test_of_many_attempts_at_once_exactly_one_holds_the_lease(run):
    with ThreadPoolExecutor(8) as pool:
        attempts = sorted(pool.map(run.begin_attempt, [run.submission(1)] * 40), key=lambda each: each.number)
    assert [each.number for each in attempts] == list(range(1, 41))
    attempts[-1].check_lease()
    for attempt in attempts[:-1]:
        with pytest.raises(SupersededError):
            attempt.check_lease()


def test_a_newer_format_is_refused(run):
    write_json(run.path / "run.json", {"format": 99})
    with pytest.raises(InputError, match="Update Staffel"):
        Run.open(run.path)


def test_a_name_finds_its_run_unless_it_is_ambiguous(run, tmp_path):
    registry.remember("big", run)
    assert registry.find_run("big") == run
    (other := Run(tmp_path / "other")).create()
    registry.remember("big", other)
    with pytest.raises(InputError, match="Several runs"):
        registry.find_run("big")


def test_a_checkpoint_stays_in_sight_while_it_is_replaced(run):
    for name in ("step_0000005", "step_0000010.replaced", "step_10000000", ".attempt-1", "step_0000011.tar"):
        (run.checkpoints / name).mkdir()
    assert [path.name for path in committed.resumable_directories(run)] == [
        "step_10000000",
        "step_0000010.replaced",
        "step_0000005",
    ]


@pytest.mark.parametrize("content", ['{"name": "an experiment"}', "[1]", '{"format": "csv"}'])
def test_another_programs_run_json_makes_no_run(run, content):
    (run.path / "run.json").write_text(content)
    with pytest.raises(InputError, match="is not Staffel's"):
        Run.open(run.path)
