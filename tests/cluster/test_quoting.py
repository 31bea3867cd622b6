"""Any text, through the rendered script, to real bash and to sbatch."""

import copy
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import ROOT

from staffel.cluster.script import rank_python, render
from staffel.cluster.sites.pinning import plan_pinning
from staffel.errors import InputError
from staffel.run.directory import Run
from staffel.spec.findings import Findings
from staffel.spec.loading.load import load_spec
from staffel.workloads.megatron.rank_program import rank_program

SYNTAX = [*"$`\\\"'!~=*?{}[]()<>|&;#%,: ", "$(touch x)", "${A}", "%j", "ß", "日本", "\u2028", "\xa0", " hetjob ", "-B"]
CONTROLS = ["\n", "\r", "\r\n", "\t", "\x01", "\x7f", "\udcff", "\n#PBS -N x", "\n#SBATCH --hold"]
PRINTABLE = st.characters(min_codepoint=32, codec="utf-8")
# The spec's checks refuse control characters in all but a variable's value and the container's options.
LINES = st.lists(st.sampled_from(SYNTAX) | PRINTABLE, max_size=12).map("".join)
TEXTS = st.lists(st.sampled_from(SYNTAX + CONTROLS) | PRINTABLE, max_size=12).map("".join)
FILE_NAMES = LINES.map(lambda text: "x" + text.replace("/", ""))


@pytest.fixture(scope="module")
def script_with():
    tiny = load_spec(ROOT / "configs/tiny.yaml", ["site=testcluster"], Findings(dry_run=True))[0]

    def script_with(data_paths=(), **changes):
        spec = copy.deepcopy(tiny)
        for key, value in {"run_dir": str(Path.cwd()), **changes}.items():
            section, _, name = key.rpartition("__")
            setattr(getattr(spec, section) if section else spec, name, value)
        submission = Run(Path(spec.run_dir)).submission(1)
        program = rank_program(spec, submission, rank_python(spec), list(data_paths))
        return render(spec, plan_pinning(spec), submission, program)

    return script_with


def in_bash(script, last_line):
    """The words that `last_line` prints in place of the supervisor's start."""
    printed = subprocess.check_output(["bash"], input=os.fsencode(script.rpartition("\nexec ")[0] + "\n" + last_line))
    return os.fsdecode(printed).split("\0")[:-1]


@pytest.mark.slow
@settings(max_examples=25)
@given(TEXTS)
@example("".join(SYNTAX + CONTROLS))
def test_any_value_reaches_the_ranks_unchanged_and_sbatch_sees_nothing_of_it(script_with, text):
    script = script_with(env={"VALUE": text, "ON_NODE": "${node:HOME}" + text})
    assert in_bash(script, "printenv -0 VALUE ON_NODE") == [text, os.environ["HOME"] + text]
    assert "\r" not in script and "\n#PBS" not in script and "\n#SBATCH --hold" not in script


@pytest.mark.slow
@settings(max_examples=25)
@given(FILE_NAMES, TEXTS)
@example("".join(it for it in SYNTAX if it not in ',:"'), "".join(CONTROLS))
def test_any_path_stays_one_word_of_the_ranks_command_or_is_refused(script_with, name, option):
    (run := Path.cwd() / name).mkdir(exist_ok=True)
    image, python, data = f"/images/{name}.sif", f"/{name}/python", f"/data/{name}"
    settings = {"container__image": image, "container__options": [option], "job__python": python}
    try:
        script = script_with([data], run_dir=str(run), **settings)
    except InputError:
        assert set(name) & set(',:^"') or name[-1].isspace() or name[-1] == "\\"
        return
    directory, *words = in_bash(script, r'printf "%s\0" "$PWD" "${ranks[@]}"')
    assert (directory, words[-1], words[-6]) == (str(run), f"{run}/submissions/1", python)
    assert words[-16:-10] == ["--bind", data, "--bind", str(run), option, image]


@settings(max_examples=5)
@given(TEXTS)
@example("".join(SYNTAX + CONTROLS))
def test_any_value_crosses_into_a_container_that_cleans_the_environment(text):
    command = ["env", "-i", "bash", ROOT / "launch/rank.sh", "--variables-on-stdin", "/s", "printenv", "-0", "VALUE"]
    rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "TMPDIR": str(Path.cwd()), "SLURM_NO-NAME": "1"}
    environment = os.environ | rank | {"STAFFEL_CONTAINER_GETS": "VALUE", "VALUE": text}
    entry = [sys.executable, "-S", ROOT / "src/staffel/cluster/entry.py"]
    assert subprocess.check_output([*entry, *command], env=environment) == os.fsencode(text) + b"\0"


@settings(max_examples=25)
@given(LINES.filter(lambda text: text.lower() not in ("true", "false")), LINES.filter(bool))
@example("", "true")
def test_any_option_stays_one_word_of_its_directive(script_with, comment, name):
    script = script_with(name=name, job__sbatch={"comment": comment})
    words = [shlex.split(line[8:], comments=True) for line in script.split("\n") if line.startswith("#SBATCH ")]
    assert (words[0], words[-1]) == ([f"--job-name={name}"], [f"--comment={comment}"])


@pytest.mark.slow
@pytest.mark.long
@settings(max_examples=25)
@given(LINES.map("<{}>".format))
@example("".join(SYNTAX))
def test_any_option_reaches_slurm_unchanged(cluster, script_with, text):
    Path("script").write_bytes(script_with(job__sbatch={"comment": text, "hold": "true"}).encode())
    assert cluster.run("sh", "-c", "squeue -h -o %k -j $(sbatch --parsable script)") == text
