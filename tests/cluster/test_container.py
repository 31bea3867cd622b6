"""Real Apptainer, and the CPU image from the definition that users build. NVIDIA's libraries are stand-ins."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import ROOT, cuda_stand_ins, events, faults, staffel, staffel_json
from support.cluster import Cluster
from support.cluster_run import ClusterRun

from staffel.cluster.container.runtime import runtime_variables
from staffel.run.directory import Run

pytestmark = pytest.mark.slow
ODD = "a=1,b=2 '\"$(touch pwned)`id`\\ \n\tü*"


@pytest.fixture(scope="module")
def image(request, tmp_path_factory, cannot_run):
    if not shutil.which("apptainer"):
        cannot_run("needs Apptainer, which is on conda-forge")
    if given := request.config.getoption("--image"):
        return Path(given)
    if os.geteuid() or not shutil.which("debootstrap"):
        cannot_run("needs root and debootstrap to build the image, or --image")
    path, home = tmp_path_factory.mktemp("image") / "cpu.sif", tmp_path_factory.mktemp("home")
    environment = os.environ | {"APPTAINER_MKSQUASHFS_ARGS": "-Xcompression-level 1", "HOME": str(home)}
    staffel("image", "build", path, "--cpu", env=environment, timeout=1200)
    assert not [file for file in home.rglob("*") if file.is_file() and file.stat().st_size > 10_000]
    return path


@pytest.fixture
def poisoned_home(tmp_path, can_have_a_cluster):
    (packages := tmp_path / "home/.local/lib/python3.11/site-packages").mkdir(parents=True)
    (packages / "torch.py").write_text("raise SystemExit('poison')")
    subprocess.run(["mount", "--bind", "-o", "ro", tmp_path / "home", tmp_path / "home"], check=True)
    home = dict.fromkeys(("HOME", "APPTAINER_HOME"), str(tmp_path / "home"))
    yield home | dict.fromkeys(("PYTHONPATH", "APPTAINERENV_PYTHONPATH"), str(packages))
    subprocess.run(["umount", "--lazy", tmp_path / "home"], check=True)


def test_a_run_in_the_image_outlives_a_node_and_ignores_a_poisoned_read_only_home(image, poisoned_home, lab, tmp_path):
    environment = os.environ | poisoned_home
    plain = ["apptainer", "exec", image, "python", "-c", "import torch"]
    assert (
        "poison" in subprocess.run(plain, env=environment | runtime_variables(), capture_output=True, text=True).stderr
    )
    del environment["XDG_STATE_HOME"], environment["XDG_CONFIG_HOME"]
    (tmp_path / "linked").symlink_to(lab.root)
    with Cluster(tmp_path / "cluster").started() as cluster:
        (home := tmp_path / "cluster_run").mkdir()
        cluster_run = ClusterRun(cluster, lab, home)
        binds = f"container.binds=[{ROOT}/tests/support, {home}]"
        settings = (f"container.image={image}", binds, f"data.root={tmp_path}/linked", "job.spare_nodes=1")
        settings += ("data.stage=node", f"data.stage_dir={tmp_path}/staged")
        cluster_run.submit(*settings, env=environment)
        cluster_run.await_training()
        assert Path(f"/proc/{cluster_run.rank(1).pid}/root/.singularity.d").is_dir()
        assert cluster_run.rank(1).environ()["APPTAINER_CONTAINER"].startswith("/run/local/staffel-copies-0/")
        assert (
            cluster_run.last("staged")["shared_bytes"] * 3
            == cluster_run.last("staged")["bytes"]
            > 3 * image.stat().st_size
        )
        faults.crash_worker(cluster_run)
        cluster_run.await_training()
        faults.kill_rank(cluster_run)
        assert [rank["host"] for rank in cluster_run.finish()["ranks"]] == ["n1", "n3"]


def variables_inside(lab, image, *overrides, **options):
    """The ranks' Python is replaced by one that reports what it finds."""
    (tools := Path("tools").absolute()).mkdir(exist_ok=True)
    report = "import json, os, importlib.util as u; "
    report += "print(json.dumps([dict(os.environ), u.find_spec('megatron.core').origin]))"
    (tools / "python").write_text(f'#!/bin/sh\npython -c "{report}" > found.json\n')
    (tools / "python").chmod(0o755)
    settings = (f"container.image={image}", f"container.binds={tools}", f"job.python={tools}/python")
    status = staffel_json("submit", lab.spec, *settings, *overrides, status=1, **options)
    return json.loads(Path(status["run_dir"], "found.json").read_text())


def test_under_singularity_the_environment_is_clean_and_any_value_arrives_unchanged(image, lab, tmp_path):
    (only := tmp_path / "bin").mkdir()
    (only / "singularity").symlink_to(shutil.which("singularity") or shutil.which("apptainer"))
    others = [each for each in os.environ["PATH"].split(":") if not Path(each, "apptainer").exists()]
    tools = ":".join([str(only), *others, "/usr/bin" * (not Path("/usr/bin/apptainer").exists())])
    environment = os.environ | {"PATH": tools, "FROM_THE_SHELL": "1", "APPTAINERENV_SMUGGLED": "1"}
    own = ("env.ODD=" + ODD.replace("$", "\\$"), "env.LANG=null", "env.WANTED=${node:FROM_THE_SHELL}")
    found, _ = variables_inside(lab, image, *own, env=environment)
    assert (found["ODD"], found["WANTED"], found["RANK"]) == (ODD, "1", "0")
    assert not found.keys() & {"FROM_THE_SHELL", "SMUGGLED", "LANG"}


def test_lumis_libfabric_settings_reach_a_rank_in_the_container(image, lab):
    """The profile is LUMI's own, moved to this machine's CPU."""
    here = "scheduler: local\nneeds_account: false\nnode: {cores: 1, gpus: 0, pinning: []}\nnetwork: {interface: lo}\n"
    Path("lumi-here.yaml").write_text(f"extends: lumi-g\n{here}")
    found, _ = variables_inside(lab, image, "site=lumi-here.yaml", "run_dir=run")
    required_by_hpe = {
        "FI_MR_CACHE_MONITOR": "userfaultfd",
        "FI_CXI_DISABLE_HOST_REGISTER": "1",
        "FI_CXI_DEFAULT_CQ_SIZE": "131072",
        "FI_CXI_RX_MATCH_MODE": "hybrid",
    }
    assert required_by_hpe.items() <= found.items()


@pytest.mark.parametrize(
    ("driver", "compat", "loaded", "said"),
    [
        ("12.2", {}, "(13, 0)", "which this rank uses"),
        ("12.2", {"folder": ""}, "(13, 0)", "which this rank uses"),
        ("12.2", {"cuda": "12.8"}, "(12, 8)", "which this rank uses"),
        ("13.0", {}, "(13, 0)", ""),
        ("13.1", {}, "(13, 1)", ""),
        ("12.3", {"init_result": 803}, "(12, 3)", "do not support this driver"),
        ("12.2", {"init_result": 804}, "(12, 2)", "do not support this kind of GPU"),
        ("12.2", {"init_result": 100}, "(13, 0)", "which this rank uses"),
    ],
    ids=["older", "plain-package", "older-minor", "same", "newer", "odd-branch", "desktop-gpu", "broken-gpu"],
)
def test_a_rank_gets_the_images_cuda_compat_only_on_an_older_driver_that_it_supports(
    image, driver, compat, loaded, said
):
    options = [*cuda_stand_ins.driver(driver), *cuda_stand_ins.compat(**compat), "--bind", f"{ROOT}/src:/run/code"]
    rank = ["env", "RANK=0", "LOCAL_RANK=0", "WORLD_SIZE=1", "STAFFEL_GPUS=0", "bash", ROOT / "launch/rank.sh", "/run"]
    report = ["python", "-B", "-c", "from staffel.system.cuda_driver import *; print(supported_cuda())"]
    command = ["apptainer", "exec", "--cleanenv", "--bind", ROOT / "launch", *options, image, *rank, *report]
    done = subprocess.run(command, env=os.environ | runtime_variables(), capture_output=True, text=True)
    assert done.stdout.strip() == loaded, done.stderr
    assert said in done.stderr
    assert ("has libraries for" in done.stderr) == bool(said)


def on_stand_in_gpus(image, *options):
    return f"container.image={image}", f"container.options={json.dumps(options)}", "site.node.gpus=1"


def test_a_driver_that_is_too_old_ends_the_run_with_the_remedy_and_no_retry_or_blame(image, lab):
    options = [*cuda_stand_ins.driver("12.2"), *cuda_stand_ins.torch_for(image, "13.0")]
    overrides = on_stand_in_gpus(image, *options, *cuda_stand_ins.compat(init_result=804))
    status = staffel_json("submit", lab.spec, *overrides, "job.retries=3", status=1)
    assert (status["state"], status["cause"]) == ("failed", "config")
    assert "driver supports CUDA 12.2" in status["detail"] and "built for CUDA 12 " in status["detail"]
    run = Run(Path(status["run_dir"]))
    assert run.last_attempt() == 1
    assert [failure["culprits"] for failure in events(run, "setback")] == [[]]


def test_a_known_old_driver_is_refused_before_the_queue_unless_the_image_can_bridge_it(image, lab):
    def submit(cuda, *options, status):
        overrides = on_stand_in_gpus(image, *cuda_stand_ins.torch_for(image, cuda), *options)
        # The job ends before it starts a rank, with status 1.
        return staffel(
            "submit", lab.spec, *overrides, "site.node.driver=535", "job.setup=exit 1", "--update", status=status
        )

    refusal = submit("13.0", status=2).stderr
    assert "driver 535 supports CUDA 12" in refusal and "staffel image build" in refusal
    assert not Path("runs").exists()
    submit("13.0", *cuda_stand_ins.compat(), status=1)
    submit("12.8", status=1)


@pytest.mark.long
def test_without_the_right_to_build_the_additions_go_beside_the_image(image, lab, tmp_path):
    made = staffel_json("image", "build", "mine.sif", "--base", image, "--no-build")
    assert sorted(path.name for path in Path(made["packages"]).glob("*-info")) == ["megatron_core-0.16.1.dist-info"]
    assert variables_inside(lab, "mine.sif")[1].startswith(f"{tmp_path}/mine.sif.packages/")
    assert "--force" in staffel("image", "build", "mine.sif", "--cpu", status=2).stderr
    assert "does not exist" in staffel("image", "build", "other.sif", "--base", "./mistyped", status=2).stderr


@pytest.mark.long
def test_a_run_notices_that_its_image_or_packages_have_changed(image, lab):
    shutil.copy(image, "torch.sif")
    run = Run(Path(staffel_json("submit", lab.spec, "container.image=torch.sif", "train.steps=1")["run_dir"]))
    assert events(run, "versions")[0]["versions"]["megatron-core"] == "0.16.1"
    with Path("torch.sif").open("ab") as file:
        file.write(bytes(4096))
    (added := Path("torch.sif.packages/apex-0.1.dist-info")).mkdir(parents=True)
    (added / "METADATA").write_text("Name: apex\nVersion: 0.1\n")
    assert "has been replaced" in staffel("submit", run.path, "train.steps=2", "--dry-run").stderr
    replaced, packages = staffel_json("submit", run.path, "train.steps=2")["warnings"]
    assert "has been replaced" in replaced
    assert packages.endswith("apex none -> 0.1.")
