"""Who may write to a run, as real users find it."""

import json
import os

import pytest
from support.colleagues import GROUP

from staffel.run.checkpoints import committed
from staffel.run.directory import Run
from staffel.system.walk import remove_trees

pytestmark = pytest.mark.slow


def submit(user, *arguments, status=1):
    """The job's script ends before it starts a rank."""
    return user.staffel("submit", *arguments, "job.setup=exit 1", status=status)


def unwritable(user, run):
    return {run, *run.rglob("*")} - set(user.writable(run))


@pytest.mark.parametrize("cause", ["setgid", "umask", "acl"])
def test_nobody_else_may_write_to_a_run_that_is_not_shared(centre, cause):
    if cause == "umask":
        centre.owner.umask = 0o002
    if cause == "acl":
        centre.give_default_acl(centre.project, GROUP)
    submit(centre.owner, centre.spec, f"run_dir={(run := centre.project / 'runs/a')}")
    centre.owner.staffel("stop", run)
    assert run / "job.sbatch" in centre.colleague.readable(run)
    assert centre.colleague.writable(run) == []
    assert "share=true" in submit(centre.colleague, run, status=2).stderr


def test_the_runs_of_a_check_and_a_bench_are_not_shared_either(centre):
    centre.owner.umask = 0o002
    overrides = (centre.spec, f"run_dir={centre.project}/a", "job.setup=exit 1")
    centre.owner.staffel("check", *overrides, status=1)
    centre.owner.staffel("bench", *overrides, "--grid=train.micro_batch=6", status=1)
    runs = [path.parent for path in centre.project.rglob("run.json")]
    assert len(runs) == 2 and centre.colleague.writable(*runs) == []


def test_sharing_opens_the_run_and_nothing_else_and_a_colleague_can_take_it_over(centre):
    owner, colleague, project = centre.owner, centre.colleague, centre.project
    places = {"checkpoint.archive": "archive", "tensorboard.dir": "boards", "data.stage_dir": "staged"}
    overrides = [f"{key}={project / name}" for key, name in places.items()]
    run = project / "runs/small"
    owner.staffel(
        "submit", centre.spec, f"run_dir={run}", "share=true", "data.stage=scratch", "train.steps=2", *overrides
    )
    assert unwritable(colleague, run) == set()
    assert colleague.writable(*(project / name for name in places.values())) == []
    assert run.parent not in colleague.writable(run.parent)
    assert not [path for path in owner.home.rglob("*") if path.stat().st_mode & 0o020]

    # After a purge, the colleague goes on from the owner's archive, with copies and an archive of their own.
    remove_trees(committed.resumable_directories(Run(run)))
    next(project.glob("staged/*/*.bin")).unlink()
    done = json.loads(colleague.staffel("submit", run, "train.steps=3", "--json").stdout)
    assert (done["state"], done["step"], done["warnings"]) == ("finished", 3, [])
    archives = [Run(project / name / "small") for name in ("archive", f"archive-uid-{colleague.uid}")]
    assert [committed.newest(each).step for each in archives] == [2, 3]
    assert unwritable(owner, run) == set()
    assert "a colleague's archive" in owner.staffel("sync", run, "--tensorboard", project / "boards").stderr
    back = json.loads(owner.staffel("submit", run, "train.steps=4", "--dry-run", "--json").stdout)
    assert back["spec"]["checkpoint"]["archive"] == str(project / "archive")


def test_the_owner_shares_and_unshares_a_run_and_its_secrets_stay_closed(centre):
    owner, colleague, run = centre.owner, centre.colleague, centre.project / "a"
    submit(owner, centre.spec, f"run_dir={run}")
    secrets = run / "submissions/1/.secrets"
    owner.shell(f"umask 077; mkdir {secrets}; echo x > {secrets}/token")
    owner.shell(f"umask 077; cd {centre.project}; echo x > linked; ln linked {run}")
    submit(owner, run, "share=true")
    assert unwritable(colleague, run) == {secrets, secrets / "token"}
    assert colleague.readable(secrets, centre.project / "linked") == []
    assert "Only the owner" in submit(colleague, run, "share=false", status=2).stderr
    submit(colleague, run)
    submit(owner, run, "share=false")
    assert colleague.writable(run) == []


def test_a_finished_run_is_shared_without_a_job_and_stays_so(centre, hand_over):
    run = hand_over(centre.owner, centre.project / "a")
    data = f"data.root={centre.spec.parent}"
    centre.owner.staffel("submit", run, data, "share=true")
    assert unwritable(centre.colleague, run) == set()
    submit(centre.owner, run, data, "train.steps=11", "--accept-changes")
    assert unwritable(centre.colleague, run) == set()


def test_sharing_goes_to_the_group_of_a_default_acl_and_to_no_other(centre):
    (by_acl := centre.scratch / "by-acl").mkdir()
    centre.give_default_acl(by_acl, GROUP)
    centre.project.chmod(0o2775)
    centre.give_default_acl(centre.project, centre.other_group)
    for run in (by_acl / "a", centre.project / "a"):
        submit(centre.owner, centre.spec, f"run_dir={run}", "share=true")
        assert unwritable(centre.colleague, run) == set()
        assert centre.stranger.writable(run) == []


def test_a_run_that_was_shared_by_its_place_stays_shared(centre):
    run = centre.project / "a"
    submit(centre.owner, centre.spec, f"run_dir={run}")
    # As the released Staffel left it.
    first = Run(run).submission(1)
    first.write("spec", first.read("spec") | {"share": None})
    os.chown(first.path / "spec.json", centre.owner.uid, GROUP)
    centre.owner.shell(f"chmod -R g+rwX {run}")
    submit(centre.colleague, run)
    submit(centre.owner, centre.spec, f"run_dir={run}")
    assert unwritable(centre.colleague, run) == set()


@pytest.mark.long
def test_an_archive_that_was_shared_with_its_run_closes_once_its_owner_has_the_run_back(centre):
    owner, colleague, run, archive = centre.owner, centre.colleague, centre.project / "a", centre.project / "archive"
    submit(owner, centre.spec, f"run_dir={run}", "share=true", f"checkpoint.archive={archive}")
    owner.staffel("sync", run)
    owner.shell(f"chmod -R g+w {archive}")
    submit(colleague, run)
    colleague.staffel("sync", run)
    owner.staffel("sync", run)
    assert colleague.writable(archive / "small")
    submit(owner, run)
    owner.staffel("sync", run)
    assert colleague.writable(archive / "small") == []
    assert f"checkpoint.archive={archive}/uid-{colleague.uid}" in submit(colleague, run).stderr


def test_a_finished_run_is_closed_although_its_spec_never_said_that_it_was_shared(centre, hand_over):
    run, data = hand_over(centre.owner, centre.project / "a"), f"data.root={centre.spec.parent}"
    centre.owner.staffel("submit", run, data, "share=true")
    # As after a live change that fell back: the value in force is not the last submission's.
    last = Run(run).last_submission()
    last.write("spec", last.read("spec") | {"share": False})
    os.chown(last.path / "spec.json", centre.owner.uid, GROUP)
    assert "share" not in centre.owner.staffel("submit", run, "--dry-run").stdout.partition("Changes")[2].split("\n")[0]
    centre.owner.staffel("submit", run, "share=false")
    assert centre.colleague.writable(run) == []
