"""Input without an end is refused, and input of a flagship's size is not.

What would hang or fill the memory runs in a process with limits, so that a failure is only a failure.
"""

import argparse
import glob
import io
import json
import multiprocessing
import os
import pickle
import resource
import zipfile
from collections import OrderedDict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chats import TEMPLATE, write_tokenizer
from support.planning import load_plan_spec
from support.texts import write_jsonl

from staffel.convert.checkpoint import pickles
from staffel.convert.checkpoint.torch_dist import TorchDist
from staffel.convert.checkpoint.torch_files import TorchArchive
from staffel.convert.hugging_face.safetensors_files import locate_tensors
from staffel.convert.megatron_lm import megatron_config
from staffel.data import model_files
from staffel.data.chat.chat_encoder import with_chat_template
from staffel.data.provenance import Provenance
from staffel.data.tokenfile import TokenFile, find_prefixes, write_token_file
from staffel.data.tokenize.inputs import find_inputs
from staffel.data.tokenize.pipeline import Reporter, TokenizeTask, tokenize
from staffel.data.tokenize.records import EXAMPLE_UNIT
from staffel.data.tokenizer.encoding import load_tokenizer
from staffel.errors import InputError, StaffelError, StorageError
from staffel.plan.estimate.hardware import find_machine
from staffel.plan.failures import Delays
from staffel.plan.forecast import plan_if_gpu_known
from staffel.plan.plan_report import PlanOptions, build_report
from staffel.plan.search import ranking
from staffel.spec.findings import Findings
from staffel.storage.copier import list_source_files
from staffel.system import walk
from staffel.workloads.megatron import memory_fit


def limited(function, *arguments, cpu_seconds=10):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _limit, (cpu_seconds,)) as pool:
        return pool.submit(function, *arguments).result()


def _limit(cpu_seconds):
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + (3 << 30)
    for kind, most in ((resource.RLIMIT_CPU, cpu_seconds), (resource.RLIMIT_AS, size), (resource.RLIMIT_CORE, 0)):
        resource.setrlimit(kind, (most, most))


@pytest.fixture
def looped():
    Path("corpus/deep").mkdir(parents=True)
    for name, target in (("one", "."), ("two", "."), ("deep/up", "../.."), ("twin", "deep")):
        Path("corpus", name).symlink_to(target)
    for prefix in ("corpus/deep/a", "outside"):
        write_token_file(prefix, [[1]], 9)
        write_jsonl(f"{prefix}.jsonl", ["text"])


@pytest.mark.parametrize("path", ["corpus", "corpus/**/a", "corpus/**/**/*.idx"])
def test_links_that_loop_give_each_token_file_once(looped, tmp_path, path):
    assert limited(find_prefixes, path, str(tmp_path), cpu_seconds=3) == [f"{tmp_path}/corpus/deep/a"]


@pytest.mark.parametrize("path", ["corpus", "corpus/**/", "corpus/**/*.jsonl"])
def test_links_that_loop_give_each_input_once(looped, path):
    assert limited(find_inputs, [path], cpu_seconds=3)[0] == [Path("corpus/deep/a.jsonl")]


def test_the_root_directory_is_no_dataset():
    with pytest.raises(InputError, match="whole file system"):
        limited(find_prefixes, "/", "/", cpu_seconds=1)


@pytest.mark.parametrize("bound", ["MAX_DIRECTORIES", "MAX_ENTRIES"])
def test_a_pattern_that_leads_through_too_much_is_refused(looped, monkeypatch, bound):
    monkeypatch.setattr(walk, bound, 200)
    with pytest.raises(InputError, match="more than"):
        limited(find_inputs, ["corpus" + "/*" * 30], cpu_seconds=3)


def test_a_copy_of_links_that_multiply_is_refused(monkeypatch):
    monkeypatch.setattr(walk, "MAX_DIRECTORIES", 200)
    for level in range(30):
        Path(str(level)).mkdir()
        for name in "ab" * bool(level):
            Path(str(level), name).symlink_to(f"../{level - 1}")
    with pytest.raises(InputError, match="more than"):
        limited(list_source_files, Path("29"), cpu_seconds=3)


@pytest.mark.parametrize(
    "pattern", ["*", "**", "**/*.txt", "*/", "a/**/b*", "[ab]/../.*", "./a//?.txt", ".h/*", "no/**"]
)
def test_patterns_match_what_pythons_glob_matches(tmp_path, pattern):
    for name in ("a/b/b.txt", "a/c.txt", "a/.d.txt", ".h/e.txt", "b/[x]/f.txt", "g.txt"):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).touch()
    for whole in (f"in/{pattern}", f"{tmp_path}/in/{pattern}"):
        expected = {Path(each) for each in glob.glob(whole, recursive=True) if Path(each).exists()}  # noqa: PTH207
        assert set(map(Path, walk.Walk(whole).matches(whole))) == expected


@pytest.mark.parametrize("suffix", [".idx", ".staffel.json"])
def test_a_device_is_no_part_of_a_token_file(suffix):
    write_token_file("a", [[1]], 9)
    Path(f"a{suffix}").unlink(missing_ok=True)
    Path(f"a{suffix}").symlink_to("/dev/zero")
    with pytest.raises(StorageError, match="not a plain file"):
        limited(Provenance.read, "a", TokenFile.open("a").fingerprint)


DEEP = "model.layers=960 job.nodes=2048 job.partition=any parallel.pipeline=1 train.micro_batch=1"
ENDLESS = f"{DEEP} job.nodes=2520 model.seq=20160 train.global_batch=8648640"
LLAMA_405B = (
    "model.layers=126 model.hidden=16384 model.heads=128 model.query_groups=8 model.head_dim=128 model.ffn=53248 "
    "model.seq=8192 job.nodes=4096 job.partition=any parallel.pipeline=1 train.global_batch=2048 "
    "parallel.tensor=8 train.micro_batch=1"
)


def test_a_search_among_too_many_combinations_is_refused():
    spec = load_plan_spec(ENDLESS, "h100-80gb")
    with pytest.raises(InputError, match="more than 30,000 combinations"):
        limited(ranking.search, spec, find_machine(spec))


def test_the_bound_on_layouts_counts_all_sizes_that_a_question_tries(monkeypatch):
    spec = load_plan_spec()
    ranking.search(spec, find_machine(spec), effort=(effort := ranking.LayoutBudget()))
    monkeypatch.setattr(ranking, "MOST_LAYOUTS", effort.layouts)
    with pytest.raises(InputError, match=r"more than [\d,]+ layouts"):
        ranking.search(spec, find_machine(spec), effort=effort)


def _refusal_of_submit(spec):
    memory_fit.check_gpu_memory(plan_if_gpu_known(spec), findings := Findings(), only_warn=False)
    return findings.errors


@pytest.mark.slow
def test_a_plan_and_a_submit_answer_without_the_searches_that_are_too_large():
    spec = load_plan_spec(ENDLESS, "h100-80gb")
    assert "too many layouts" in limited(_refusal_of_submit, spec)[0]
    found = limited(build_report, spec, [], PlanOptions(False, None, Delays()), cpu_seconds=30)
    assert not found.plan.fits
    assert any("layouts" in warning for warning in found.warnings)


@pytest.mark.slow
def test_a_flagship_is_searched():
    found = build_report(load_plan_spec(LLAMA_405B, "h100-80gb"), [], PlanOptions(True, 120, Delays()))
    assert found.layouts and found.least and found.remedies and found.in_time


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["", "train.precision=fp32", "job.nodes=4 model.seq=16384", "job.nodes=2"])
def test_the_shortcuts_of_the_search_lose_no_layout(monkeypatch, keys):
    spec = load_plan_spec(keys)
    spec.lora.rank = 8 if keys == "job.nodes=2" else None
    machine = find_machine(spec)
    found, in_time = ranking.search(spec, machine), ranking.fewest_gpus_for_deadline(spec, machine, 300, Delays())
    monkeypatch.setattr(ranking, "may_fit", lambda *_: True)
    monkeypatch.setattr(ranking, "least_step_seconds", lambda *_: 0)
    assert found == ranking.search(spec, machine)
    assert in_time == ranking.fewest_gpus_for_deadline(spec, machine, 300, Delays())


def _tokenize_with(template):
    tokenizer = with_chat_template(load_tokenizer(str(write_tokenizer(Path("tokenizer"), template))), None, "")
    Path("chats.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 20)
    return tokenize(TokenizeTask(["chats.jsonl"], "out", unit=EXAMPLE_UNIT), tokenizer, 1, Reporter(), skip_broken=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "words"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "seconds"),
        ("{{ 9 ** (9 ** 9) }}", "seconds"),
        ("{{ 'a' * 2 * 10 ** 9 }}", "memory"),
        ("{{ 'a' | center(2000000000) }}", "memory"),
        ("{{ 'a' * 10 ** 8 }}", "characters"),
    ],
)
def test_a_chat_template_without_an_end_is_refused_and_not_skipped(monkeypatch, start, words):
    monkeypatch.setattr("staffel.data.chat.templates.MOST_SECONDS", 0.5)
    with pytest.raises(InputError, match=f"chat template.*{words}"):
        limited(_tokenize_with, start + TEMPLATE, cpu_seconds=5)


@pytest.mark.slow
def test_a_worker_that_a_template_holds_in_one_endless_comparison_is_killed(monkeypatch):
    monkeypatch.setattr("staffel.data.chat.templates.MOST_SECONDS", 0.2)
    nested = "[" * 5 + "0" + "] * 9999" * 5
    with pytest.raises(StaffelError, match="worker was killed"):
        _tokenize_with(f"{{{{ {nested} == {nested} }}}}{TEMPLATE}")


def _peak_growth_mib(content):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with zipfile.ZipFile("common.pt", "w") as archive:
        archive.writestr("a/data.pkl", content)
    try:
        megatron_config.CommonState.read(Path())
    except StorageError as error:
        assert str(error).count("()") == 0, "it ran out of memory"
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10


@pytest.mark.parametrize(
    "content",
    [
        b"Nr\0\0\0\x04.",
        b"\x96\0\0\0\0\1\0\0\0.",
        b"})" + b"\x85" * 1_000_000 + b"Ns.",
        b"})" + b"2\x86" * 60 + b"Ns.",
        b"ctorch\nSize\nq\0(" + b"N" * 100_000 + b"l\x85q\1" + b"h\0h\1R" * 1000 + b".",
        b"\x8f" * 8_000_000 + b".",
    ],
    ids=["memo", "length", "nesting", "doubling", "copies", "sets"],
)
def test_a_small_pickle_takes_little_memory_and_time(content):
    assert limited(_peak_growth_mib, content, cpu_seconds=5) < 200


@settings(max_examples=30)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
        lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text() | st.booleans(), inner),
    ),
    st.integers(2, 5),
)
def test_pickles_read_as_python_reads_them(value, protocol):
    whole = [value, value, "long" * 99, list(map(str, range(300))) * 2, OrderedDict(a=1)]
    assert pickles.unpickle(io.BytesIO(pickle.dumps(whole, protocol))) == whole


def test_a_checkpoints_arguments_can_always_be_printed():
    bomb = [[]]
    for _ in range(60):
        bomb = [bomb, bomb]
    with zipfile.ZipFile("common.pt", "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps({"args": argparse.Namespace(lr=bomb, tags={1}, raw=b"a")}, 2))
    assert len(limited(_printed_arguments, cpu_seconds=3)) < 200


def _printed_arguments():
    return str(megatron_config.CommonState.read(Path()).args)


def test_a_zip_is_not_unpacked_to_be_verified():
    with zipfile.ZipFile("a.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data/0", bytes(1 << 20))
    with pytest.raises(StorageError, match="compressed"):
        TorchArchive(Path("a.pt"), 0, Path("a.pt").stat().st_size).verify()


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "model.safetensors.index.json"])
def test_a_models_settings_have_a_largest_size(name):
    Path(name).touch()
    os.truncate(name, 65 << 20)
    with pytest.raises(InputError, match="larger than"):
        model_files.read_settings(Path(name))


def test_a_shape_has_a_largest_number_of_axes():
    header = json.dumps({"a": {"dtype": "F32", "shape": [2**62] * 200_000, "data_offsets": [0, 0]}}).encode()
    Path("a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(StorageError, match="damaged"):
        limited(locate_tensors, Path("a.safetensors"), cpu_seconds=3)


def write_index(ranks, tensors):
    import torch
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    index = dcp.Metadata({}, storage_data={})
    for key in (f"decoder.layers.mlp.{number}.weight" for number in range(tensors)):
        chunks = [dcp.ChunkStorageMetadata(torch.Size([rank, 0]), torch.Size([1, 9])) for rank in range(ranks)]
        properties = dcp.TensorProperties(torch.float32)
        index.state_dict_metadata[key] = dcp.TensorStorageMetadata(properties, torch.Size([ranks, 9]), chunks)
        for rank, chunk in enumerate(chunks):
            index.storage_data[dcp.MetadataIndex(key, chunk.offsets, rank)] = _StorageInfo(f"__{rank}_0.distcp", 0, 9)
    Path(".metadata").write_bytes(pickle.dumps(index))


@pytest.mark.slow
def test_the_index_of_a_checkpoint_of_4096_ranks_is_read():
    write_index(4096, 8)
    checkpoint = TorchDist(Path())
    assert len(checkpoint.parts(checkpoint.shapes)) == 4096 * 8
