"""A run on a real Slurm is changed while it trains, handed to a colleague, and branched."""

import shutil
import time
from functools import partial

import pytest
from support import ROOT, series, wait_for
from support.cluster_run import ClusterRun
from support.colleagues import GROUP, USERS, ClusterUser, project_cluster, project_directory
from support.lab import Lab
from support.samples import check_no_sample_is_repeated_or_lost, windows_read

from staffel.run.checkpoints import committed
from staffel.run.directory import Run

pytestmark = pytest.mark.slow
long = pytest.mark.long
RECIPE = (
    "train.micro_batch=4",
    "train.batch_ramp={start: 8, tokens: 2048}",
    "data.phases=[{from_tokens: 4096, weights: {code: 1, prose: 1}}]",
    "optim.schedule=constant",
    "checkpoint={every_steps: 5, keep_last: 2, keep_every: 10, keep_whole: 1}",
    "job.hang_timeout=1m",
)


@pytest.fixture(scope="module")
def centre(tmp_path_factory, can_have_a_cluster):
    directory = tmp_path_factory.mktemp("centre")
    directory.chmod(0o755)
    with project_cluster(directory) as cluster:
        people = [ClusterUser(cluster, name, directory / name) for name in USERS]
        (directory / "data").mkdir()
        yield cluster, *people, Lab(directory / "data"), project_directory(directory / "project")


@pytest.fixture
def project(centre, tmp_path, monkeypatch):
    *_, lab, directory = centre
    monkeypatch.chdir(place := project_directory(directory / tmp_path.name))
    cluster_run = ClusterRun(centre[1], lab, place, steps=80)
    cluster_run.submit = partial(cluster_run.submit, "share=true")
    yield cluster_run
    if jobs := centre[0].jobs():
        centre[0].run("scancel", *reversed(jobs))
    centre[0].await_idle()


def await_step(run, step=0):
    """Of the newest submission."""

    def is_there():
        attempts = run.last_submission().state().attempts
        assert not run.last_submission().state().has_ended
        return any(line["step"] > step and line["attempt"] in attempts for line in run.metrics.recent())

    wait_for(is_there, 200)


def jobs_of_attempts(cluster_run):
    return [event["job_id"] for event in cluster_run.events("attempt")]


@pytest.mark.long
def test_three_months_of_a_run(centre, project):
    _, owner, colleague, *_ = centre
    cluster_run, run = project, project.run
    cluster_run.plant("note_samples", 1)
    first_job = cluster_run.submit(*RECIPE)["job_id"]
    await_step(run, 10)

    # The blend and the code change within the job.
    mended = shutil.copytree(ROOT / "src/staffel", cluster_run.directory / "mended/staffel")
    (mended / "train/__init__.py").write_text("print('the mended trainer')\n")
    change = ("submit", run.path, "data.phases.0.weights.code=5", "--accept-changes", "--update-code")
    said = owner.staffel(*change, variables=[f"PYTHONPATH={mended.parent}"]).stdout
    assert f"job {first_job} finishes its step, saves, and goes on with the change" in said
    await_step(run)
    changed_at = cluster_run.last("yielded")["step"]
    assert jobs_of_attempts(cluster_run) == [first_job, first_job]
    assert ["mended" in run.rank_log(attempt, 0).read_text() for attempt in (1, 2)] == [False, True]

    # The colleague marks a step, and takes the run over with a change of their own.
    marked = colleague.json("save", run.path, "--keep", "--wait")["step"]
    assert colleague.json("status", run.path)["state"] == "running"
    second_job = colleague.json("submit", run.path, "job.time=2h")["job_id"]
    await_step(run)
    assert colleague.job(second_job, "UserName") == "colleague"
    assert "mended" in run.rank_log(3, 0).read_text()
    cluster_run.plant("pause_seconds", 0)
    assert cluster_run.await_end()["state"] == "finished"
    assert jobs_of_attempts(cluster_run) == [first_job, first_job, second_job]

    assert [line["step"] for line in run.metrics.read()] == list(range(1, 81))
    check_no_sample_is_repeated_or_lost(cluster_run, run, 80)
    texts, steps, names = windows_read(cluster_run, run, 80)
    assert [len(rows) for rows in steps[:8]] == [8, 8, 8, 8, 16, 16, 24, 24]
    prose = set(texts[names["prose"]]) - set(texts[names["code"]])
    for rows, share in ((steps[:7], 1 / 4), (steps[9:changed_at], 1 / 2), (steps[changed_at:], 1 / 6)):
        rows = [row for each in rows for row in each]
        assert sum(row in prose for row in rows) / len(rows) == pytest.approx(share, abs=0.03)
    found = {each.step: each.is_thinned for each in committed.with_weights(run)}
    assert found == {**dict.fromkeys(range(10, 80, 10), True), marked: False, 75: False, 80: False}

    # The owner, back again, cools the marked step down on a branch.
    cooling = (f"optim.decay_start={marked}", "optim.schedule=linear", "optim.min_lr=0", f"train.steps={marked + 4}")
    done = owner.json("submit", run.path, "--branch", "cool", "--from-step", marked, *cooling, "--wait")
    branch = Run(run.path.with_name("cool"))
    assert (done["state"], done["run_dir"]) == ("finished", str(branch.path))
    assert series(branch, "lr") == pytest.approx([3e-3 * left / 5 for left in (4, 3, 2, 1)])
    assert series(branch)[0] == series(run)[marked]
    check_no_sample_is_repeated_or_lost(cluster_run, branch, marked + 4)
    assert {path.lstat().st_gid for path in run.path.rglob("*")} == {GROUP}


@pytest.mark.long
def test_a_shared_runs_jobs_open_nothing_else_and_it_can_be_unshared_while_it_trains(centre, project):
    def open_to_the_group(*roots):
        paths = [path for root in roots for path in (root, *root.rglob("*"))]
        return [path for path in paths if not path.is_symlink() and path.stat().st_mode & 0o022]

    places = {key: project.directory / key for key in ("checkpoint.archive", "data.stage_dir", "tensorboard.dir")}
    project.submit("data.stage=scratch", *(f"{key}={path}" for key, path in places.items()))
    project.await_more("archived", 0)
    assert open_to_the_group(places["data.stage_dir"], places["tensorboard.dir"]) == []
    centre[1].staffel("submit", project.run.path, "share=false")
    await_step(project.run)
    project.plant("pause_seconds", 0)
    assert project.await_end()["state"] == "finished"
    assert open_to_the_group(project.run.path, *places.values()) == []


def test_the_first_owners_waiting_job_leaves_without_harm(centre, project):
    _, owner, colleague, *_ = centre
    held = project.submit("job.sbatch.hold=true", "job.successors=0")["job_id"]
    assert colleague.json("stop", project.run.path)["state"] == "stopped"
    theirs = colleague.json("submit", project.run.path)["job_id"]
    owner.run("scontrol", "release", held)
    project.await_more("left", 0, job_id=held)
    wait_for(lambda: owner.jobs() == [theirs])
    status = owner.json("status", project.run.path)
    assert (status["state"], status["job_id"], status["attempt"]) == ("queued", theirs, 0)


def test_a_queued_job_keeps_its_place_through_a_change_that_it_can_carry_out(centre, project):
    owner, run = centre[1], project.run
    held = project.submit("job.sbatch.hold=true")["job_id"]
    assert owner.json("submit", run.path, "optim.lr=1e-3")["job_id"] == held
    wider = owner.json("submit", run.path, "job.nodes=1")["job_id"]
    assert wider != held
    assert owner.json("status", run.path)["job_id"] == wider
    assert owner.json("stop", run.path)["state"] == "stopped"
    assert owner.jobs() == []


def test_a_change_whose_submit_was_killed_can_be_repeated(centre, project):
    owner, run = centre[1], project.run
    held = project.submit("job.sbatch.hold=true")["job_id"]
    (sbatch := project.directory / "sbatch").write_text('#!/bin/sh\n[ "$1" = --test-only ] || kill -9 $PPID\n')
    sbatch.chmod(0o755)
    owner.staffel("submit", run.path, "optim.lr=1e-3", variables=[f"PATH={project.directory}:/usr/bin"], status=-9)
    assert owner.json("submit", run.path, "optim.lr=1e-3")["job_id"] == held
    assert (project.last("handed_in")["submission"], run.submission(1).yield_file.exists()) == (3, True)


@long
def test_a_second_change_may_come_while_the_first_is_starting(centre, project):
    owner, job = centre[1], project.submit("train.steps=400")["job_id"]
    project.await_training()
    owner.staffel("submit", project.run.path, "job.setup=sleep 8", "job.start_timeout=40s")
    project.await_more("superseded", 0)
    owner.staffel("submit", project.run.path, "job.setup=[]", "job.start_timeout=30m")
    await_step(project.run)
    time.sleep(45)
    assert owner.json("stop", project.run.path, "--wait")["cause"] is None
    assert jobs_of_attempts(project) == [job, job]


@long
def test_a_colleague_who_changes_nothing_lets_the_job_train_to_its_end(centre, project):
    first_job = project.submit()["job_id"]
    project.await_training()
    assert "trains on to its end" in centre[2].staffel("submit", project.run.path).stdout
    assert centre[1].json("status", project.run.path)["job_id"] == first_job
    project.plant("pause_seconds", 0)
    assert project.await_end()["state"] == "finished"
    assert jobs_of_attempts(project) == [first_job]


@long
@pytest.mark.parametrize("fault", ["job.setup=false", "env.PYTHONHOME=/nowhere", "job.python=/bin/false"])
@pytest.mark.parametrize("allocation", ["job.spare_nodes=0", "job.spare_nodes=1"])
def test_a_change_that_fails_to_start_falls_back(centre, project, fault, allocation):
    first_job = project.submit()["job_id"]
    project.await_training()
    centre[1].staffel("submit", project.run.path, fault, allocation, "--accept-changes")
    project.await_more("fell_back", 0)
    status = project.finish()
    assert "did not start, and the run goes on without it" in " ".join(status["warnings"])
    assert (set(jobs_of_attempts(project)) == {first_job}) == (allocation == "job.spare_nodes=0")


@long
def test_a_change_of_the_nodes_goes_through_a_new_job_with_the_same_losses(centre, project):
    first_job = project.submit()["job_id"]
    project.await_training()
    second_job = centre[1].json("submit", project.run.path, "job.spare_nodes=1")["job_id"]
    project.await_more("took_effect", 0)
    assert len(centre[1].jobs()) == 2
    project.finish()
    assert jobs_of_attempts(project) == [first_job, second_job]
    assert not project.events("setback")


@long
@pytest.mark.parametrize("how", ["stop", "scancel"])
def test_a_run_can_be_ended_while_a_change_is_on_trial(centre, project, how):
    owner = centre[1]
    job = project.submit()["job_id"]
    project.await_training()
    owner.staffel("submit", project.run.path, "job.setup=sleep 3")
    project.await_more("superseded", 0)
    owner.staffel("stop", project.run.path) if how == "stop" else owner.run("scancel", job)
    assert project.await_end()["state"] == "stopped"
    assert not project.events("fell_back")
