import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, staffel, staffel_json

from staffel.cluster.container.apptainer import bind_directories
from staffel.cluster.rank_command import RankCommand
from staffel.cluster.scheduler.inherited_variables import without_job_variables
from staffel.cluster.scheduler.side_jobs import sbatch_options
from staffel.cluster.script import rank_python, render
from staffel.cluster.sites.pinning import plan_pinning
from staffel.errors import InputError
from staffel.run.directory import Run
from staffel.spec.findings import Findings
from staffel.spec.loading.load import load_spec
from staffel.storage.staging import copy_name
from staffel.workloads.megatron.rank_program import rank_program

ON_JUWELS = ("job.account=opengptx", "container.image=/p/project/torch.sif", "run_dir=/p/scratch/teuken7b")
ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
HOSTILE = "a b'c\"d,e%j$(touch pwned)`id` #f;g&\\h"


def spec_of(name, *overrides):
    return load_spec(ROOT / f"configs/{name}.yaml", overrides, Findings(dry_run=True))[0]


def script_of(spec):
    submission = Run(Path(spec.run_dir)).submission(1)
    program = rank_program(spec, submission, rank_python(spec))
    return render(spec, plan_pinning(spec), submission, program)


def test_the_juwels_script_is_the_recorded_one():
    script = staffel("submit", "configs/teuken7b.yaml", *ON_JUWELS, "--dry-run", env=os.environ | ASCII).stdout
    python = str(Path(sys.executable).resolve())
    assert script.replace(python, "/usr/bin/python3") == Path(__file__).with_name("teuken7b.sbatch").read_text()


def test_a_job_with_spares_outlives_a_node_only_where_the_site_lets_it():
    at_jsc = (*ON_JUWELS, "job.spare_nodes=2")
    assert "--no-kill" not in script_of(spec_of("teuken7b", *at_jsc))
    assert "#SBATCH --no-kill" in script_of(spec_of("teuken7b", *at_jsc, "site.node_failure_kills_job=false"))


def test_a_dry_run_needs_no_cluster_or_data_and_writes_nothing(tmp_path):
    answer = staffel_json("submit", "teuken7b", "--dry-run")
    assert list(tmp_path.iterdir()) == []
    assert (answer["spec"]["job"]["nodes"], answer["spec"]["train"]["steps"]) == (128, 953_675)
    assert "apptainer exec --nv" in answer["script"]
    # JSC's table of GPUs, their cores, and their adapters.
    for pin, near in zip(answer["pinning"], (18, 6, 42, 30), strict=True):
        assert set(range(near, near + 6)) < set(pin["cores"])
        assert (pin["gpu"], pin["nic"]) == (pin["local_rank"], f"mlx5_{pin['local_rank']}")


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("teuken7b", ()),
        ("teuken7b", (*ON_JUWELS, "train.deterministic=true", "site.node.exclusive=false", "job.setup=module load X")),
        ("tiny", (f"env.A={HOSTILE}", "env.B=${node:TMPDIR}/x", "env.C=null", "env.D=a\nb", "run_dir=/a b/$(c)")),
        ("teuken7b", ("data.stage=node", "container.image=/a b.sif", "site.node.disk=${node:LOCAL}/a b")),
    ],
)
def test_scripts_pass_shellcheck(shellcheck, name, overrides):
    done = subprocess.run([shellcheck, "-"], input=script_of(spec_of(name, *overrides)), text=True, capture_output=True)
    assert done.returncode == 0, done.stdout


def test_on_a_shared_node_slurm_binds_and_only_the_needed_gpus_are_asked_for():
    script = script_of(spec_of("teuken7b", "site.node.exclusive=false", "job.ranks_per_node=2"))
    assert "mask_" not in script
    assert "--exclusive" not in script
    for option in ("--cpu-bind=cores", "--gres=gpu:2", "--cpus-per-task=12"):
        assert option in script


@pytest.mark.parametrize(
    "change",
    ["job.ranks_per_node=2", "site.node.pinning=[{cores: 0-17}, {cores: 18-23}, {cores: 24-35}, {cores: 36-47}]"],
)
def test_no_count_of_cores_narrows_a_step_whose_masks_are_not_an_even_split_of_the_node(change):
    script = script_of(spec_of("teuken7b", change))
    assert "mask_cpu" in script and "cpus-per-task" not in script


def test_a_side_jobs_options_are_switched_and_replaced_as_the_jobs_are():
    given = "site.cpu_jobs.sbatch={contiguous: True, export: false, time: 2h, cpus_per_task: 3}"
    options = sbatch_options(spec_of("teuken7b", given), {})
    assert {"--contiguous", "--time=120"} < set(options)
    assert [it for it in options if it.startswith(("--cpus", "--export"))] == ["--cpus-per-task=3"]


def test_each_rank_gets_the_gpu_and_adapter_of_its_table_entry():
    table = {"STAFFEL_GPUS": "2,0", "STAFFEL_NICS": "mlx5_3,mlx5_1", "WORLD_SIZE": "8", "PATH": "/usr/bin:/bin"}
    command = [
        "bash",
        ROOT / "launch/rank.sh",
        "/s",
        "printenv",
        "RANK",
        "STAFFEL_GPU",
        "UCX_NET_DEVICES",
        "PYTHONPATH",
    ]
    found = subprocess.check_output(command, env={**table, "RANK": "5", "LOCAL_RANK": "1"}, text=True)
    assert found.split() == ["5", "0", "mlx5_1:1", "/s/code"]


def test_a_temporary_directory_that_the_rank_cannot_see_is_replaced():
    environment = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "TMPDIR": "/not/bound", "PATH": "/usr/bin:/bin"}
    command = ["bash", ROOT / "launch/rank.sh", "/s", "printenv", "TORCHINDUCTOR_CACHE_DIR"]
    assert subprocess.check_output(command, env=environment, text=True).startswith("/tmp/")


def test_the_callers_job_does_not_leak():
    leaks = ["SLURM_CPU_BIND", "SLURM_MEM_PER_CPU", "SRUN_CPUS_PER_TASK", "SBATCH_PARTITION", "PMI_RANK", "PMIX_RANK"]
    leaks += ["RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "CUDA_VISIBLE_DEVICES"]
    leaks += ["SINFO_PARTITION", "_SLURM_SPANK_OPTION_pyxis_container_image"]
    kept = ["SLURM_CONF", "PATH", "RANKING"]
    assert list(without_job_variables(dict.fromkeys(leaks + kept, "1"), for_slurm=True)) == kept


def test_binds_follow_links_and_refuse_what_apptainer_would_split(tmp_path):
    for name in ("real/deep", "links"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "real/x.bin").touch()
    (tmp_path / "links/x.bin").symlink_to(tmp_path / "real/x.bin")
    found = bind_directories([str(tmp_path / "links/x.bin"), str(tmp_path / "real/deep")])
    assert found == [str(tmp_path / "links"), str(tmp_path / "real")]
    (tmp_path / "project").symlink_to("real")
    (tmp_path / "links/y.bin").symlink_to(tmp_path / "project/x.bin")
    assert bind_directories([str(tmp_path / "links/y.bin")]) == [
        str(tmp_path / it) for it in ("links", "project", "real")
    ]
    for name in ("a,b", "a:b", "a^b", "a ", "a\\", "a\udcff"):
        with pytest.raises(InputError, match="cannot bind"):
            bind_directories([str(tmp_path / name)])


@pytest.mark.parametrize("site", [ON_JUWELS, ("site=local",), ("site=local", "container.image=/i.sif")])
@pytest.mark.parametrize("profile", [(), ("profile.tool=nsys",)])
def test_the_scripts_rank_command_splits_into_its_parts(site, profile):
    spec = spec_of("teuken7b", *site, *profile)
    array = "ranks=(" + script_of(spec).partition("\nranks=(")[2].partition("\n)\n")[0] + "\n)\n"
    listing = f'submission=/s python=py\n{array}printf "%s\\n" "${{ranks[@]}}"'
    words = subprocess.check_output(["bash", "-c", listing], text=True).splitlines()
    command = RankCommand.parse(words)
    assert command.words == words
    assert command.entry == ("py", "-B", "-S", "/s/code/staffel/cluster/entry.py")
    assert command.image == tuple(filter(None, [spec.container.image]))
    assert (bool(command.srun), bool(command.profiler)) == (spec.on_slurm, bool(profile))
    assert command.program[1:] == ("-B", "-u", "-m", "staffel.train", "/s")
    assert RankCommand.parse(words[len(command.srun) + 4 :]) == dataclasses.replace(command, srun=(), entry=())


@pytest.mark.parametrize("on_the_node", ["image", "data", "nothing"])
def test_a_rank_takes_its_nodes_copy_of_the_image_and_binds_no_directory_that_is_missing(tmp_path, on_the_node):
    copies, image = tmp_path / "copies", "/shared/torch.sif"
    own_image = copies / copy_name(image)
    if on_the_node != "nothing":
        own_image.parent.mkdir(parents=True)
    if on_the_node == "image":
        own_image.touch()
    variables = {"RANK": "1", "STAFFEL_CONTAINER_GETS": "", "STAFFEL_IMAGE": image, "STAFFEL_NODE_COPIES": str(copies)}
    inside = ["bash", "/s/launch/rank.sh", "--variables-on-stdin", "/s", "python"]
    entry = [sys.executable, "-S", ROOT / "src/staffel/cluster/entry.py"]
    printed = subprocess.check_output([*entry, "echo", "--bind", copies, image, *inside], env=os.environ | variables)
    expected = {"image": ["--bind", copies, own_image], "data": ["--bind", copies, image], "nothing": [image]}
    assert printed.decode().split() == [*map(str, expected[on_the_node]), *inside]
