"""A run trains on the token files that were submitted, or not at all."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import events, series
from support.synthetic_run import DAY, SyntheticRun, command, path_with_squeue
from support.texts import write_jsonl

from staffel.data.corpus import checksum_task
from staffel.data.corpus.datasets import open_datasets
from staffel.data.tokenfile import GuardedTokenFile, TokenFile, write_token_file
from staffel.data.tokenize.pipeline import TokenizeTask
from staffel.data.tokenize.shards import ShardPlan, split_into_shards
from staffel.data.tokenizer.encoding import load_tokenizer
from staffel.errors import InputError, StorageError
from staffel.storage import checksums
from staffel.storage.copier import Copier
from staffel.storage.staging import Staging
from staffel.submit import delivery

pytestmark = pytest.mark.slow

OWN = ("data.root=.", "data.sets=[web]", "run_dir=run")
IDS = np.random.default_rng(0).integers(1, 100, 200_000)
# The fingerprint's eight probes all miss this token.
UNPROBED = 70_000


@pytest.fixture(autouse=True)
def web():
    write_token_file("web", np.split(IDS, 1000), 119)
    for suffix in (".bin", ".idx"):
        os.utime(f"web{suffix}", (1e9, 1e9))


@pytest.fixture
def large(monkeypatch):
    """The corpus counts as too large for `submit` to read."""
    monkeypatch.setattr(checksums, "LOGIN_NODE_BYTES", 1 << 16)


def rewrite(path, place=2 * UNPROBED):
    with Path(path).open("r+b") as file:
        file.seek(place)
        file.write(b"\x77")


def rewrite_and_keep_the_time(path):
    before = Path(path).stat()
    rewrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path):
    rewrite(shutil.copyfile(path, "new"))
    Path("new").replace(path)


def copy_again(path):
    Path(shutil.copyfile(path, "new")).replace(path)


def reader(submission) -> GuardedTokenFile:
    return open_datasets(submission)[0].shards[0].file


def submit(lab, *overrides, **consent):
    return lab.freeze(lab.spec, *OWN, *overrides, assume_ended=True, **consent)


def staged(lab, where, monkeypatch):
    submission = submit(lab, f"data.stage={where}", "site.node.disk=/unused")
    delivery.copy_to_scratch(submission, lambda *_: None, on_login_node=True)
    if where == "node":
        monkeypatch.setenv("STAFFEL_NODE_COPIES", str(Path("node").absolute()))
        Copier(Path("node"), Staging.load(submission).files_for_nodes(None)).run()
    return submission


@pytest.mark.parametrize("change", [rewrite, rewrite_and_keep_the_time, replace])
@pytest.mark.parametrize("where", ["none", "scratch", "node"])
def test_changed_tokens_are_never_read(lab, monkeypatch, where, change):
    file = reader(staged(lab, where, monkeypatch))
    assert file.read(UNPROBED, 9).tolist() == IDS[UNPROBED:][:9].tolist()
    change(f"{file.prefix}.bin")
    assert TokenFile.open(file.prefix).fingerprint == file.fingerprint
    with pytest.raises(StorageError, match=r"web.*\.bin has changed since the submit"):
        file.read(UNPROBED, 9)


def test_a_changed_index_is_never_read(lab):
    file = reader(submit(lab))
    # The first two documents trade a token, so that the sum of the lengths stays.
    with Path("web.idx").open("r+b") as index:
        index.seek(34)
        index.write(np.array([199, 201], "<i4").tobytes())
    with pytest.raises(StorageError, match=r"web\.idx has changed"):
        file.lengths()


@pytest.mark.parametrize("change", [os.utime, copy_again])
@pytest.mark.parametrize("where", ["none", "scratch", "node"])
def test_a_touched_file_or_an_equal_copy_is_still_read(lab, monkeypatch, where, change):
    file = reader(staged(lab, where, monkeypatch))
    change(f"{file.prefix}.bin")
    for start, count in ((0, len(IDS)), (32_767, 2), (len(IDS) - 1, 1), (5, 0)):
        assert file.read(start, count).tolist() == IDS[start:][:count].tolist()


@pytest.mark.parametrize("where", ["none", "scratch", "node"])
def test_a_large_file_gets_its_checksums_while_the_run_trains(lab, large, monkeypatch, where):
    submission = staged(lab, where, monkeypatch)
    file = reader(submission)
    Path(f"{file.prefix}.bin").chmod(0o640)
    assert checksum_task.start(submission, open_datasets(submission)).wait() == 0
    os.utime(f"{file.prefix}.bin")
    assert reader(submission).read(0, len(IDS)).tolist() == IDS.tolist()
    rewrite(f"{file.prefix}.bin")
    with pytest.raises(StorageError, match="has changed"):
        file.read(UNPROBED, 9)


@pytest.mark.parametrize("where", ["none", "scratch", "node"])
def test_a_large_file_that_is_written_before_it_has_checksums_is_not_read(lab, large, monkeypatch, where):
    file = reader(staged(lab, where, monkeypatch))
    rewrite(f"{file.prefix}.bin")
    for read in (file.guards[0].compute_checksums, lambda: file.read(UNPROBED, 9)):
        with pytest.raises(StorageError, match="before its checksums"):
            read()


def test_a_large_copy_that_is_staged_again_is_still_read(lab, large, monkeypatch):
    file = reader(submission := staged(lab, "scratch", monkeypatch))
    file.read(0, 9)
    Path(f"{file.prefix}.bin").unlink()
    delivery.copy_to_scratch(submission, lambda *_: None, on_login_node=True)
    assert file.read(0, 9).tolist() == IDS[:9].tolist()


def test_a_rewritten_source_does_not_replace_the_sound_copy(lab, monkeypatch):
    submission = staged(lab, "scratch", monkeypatch)
    rewrite("web.bin")
    delivery.copy_to_scratch(submission, lambda *_: None, on_login_node=True)
    assert reader(submission).read(0, len(IDS)).tolist() == IDS.tolist()


def test_an_untouched_file_costs_no_further_read(lab, monkeypatch):
    file, sizes, pread = reader(submit(lab)), [], os.pread
    monkeypatch.setattr(os, "pread", lambda *arguments: sizes.append(arguments[1]) or pread(*arguments))
    file.read(UNPROBED, 9)
    assert sizes == [18]


def test_a_run_stops_at_changed_data_and_goes_on_only_with_consent(lab):
    submission = submit(lab, "train.steps=2")
    rewrite("web.bin")
    run = lab.supervise(submission, "failed")
    assert "web.bin has changed since the submit" in events(run, "ended")[-1]["detail"]
    assert not series(run)
    os.utime("web.bin")
    run = lab.resume(run)
    os.utime("web.bin")
    lab.freeze(run.path, "train.steps=3")
    rewrite("web.bin", 2 * UNPROBED + 2)
    with pytest.raises(InputError, match=r"(?s)web\.bin.*--accept-changes"):
        lab.freeze(run.path, "train.steps=3", assume_ended=True)
    assert len(series(lab.resume(run, "train.steps=3", accept_changes=True, assume_ended=True))) == 3


def test_later_submissions_keep_the_checksums_of_a_large_file(lab, large):
    submission = submit(lab, "train.steps=2")
    reader(submission).guards[0].compute_checksums()
    run = lab.supervise(submission)
    os.utime("web.bin")
    assert len(series(lab.resume(run, "train.steps=3"))) == 3


@pytest.mark.parametrize("change", [rewrite, replace, Path.unlink])
def test_the_status_check_reports_changed_data_and_no_touch(lab, tmp_path, monkeypatch, change):
    monkeypatch.setenv("PATH", path_with_squeue(tmp_path))
    real, synthetic_run = submit(lab), SyntheticRun(lab, tmp_path / "big").start_job(DAY).train(range(1, 31))
    for path in real.path.glob("*.json"):
        if path.stem in ("data", "checksums"):
            shutil.copy(path, synthetic_run.submission.path)
    os.utime("web.bin")
    assert command("status", "--check", "big") == ""
    change(Path("web.bin"))
    assert "[data]" in command("status", "--check", "big", status=1)


def test_a_change_that_a_rank_found_in_a_large_file_is_found_from_the_login_node(lab, large):
    file = reader(submission := submit(lab))
    file.guards[0].compute_checksums()
    rewrite("web.bin")
    with pytest.raises(StorageError):
        file.read(UNPROBED, 9)
    assert list(checksums.find_changed_files(reader(submission).guards, 1 << 16)) == [file.guards[0]]


@pytest.fixture
def sharded():
    """Four shards are planned, and none is made."""
    inputs = [str(write_jsonl(f"{name}.jsonl", [name * 300] * 30)) for name in "abcd"]
    plan = ShardPlan(Path("tokens/corpus/.jobs"))
    plan.write(split_into_shards(TokenizeTask(inputs, "tokens/corpus"), 4), load_tokenizer("bytes"), skip_broken=False)
    return plan


@pytest.mark.parametrize("path", ["tokens/corpus", "tokens", "tokens/corpus/*", "tokens/*/*.bin", "tokens/**/0*"])
def test_a_corpus_that_lacks_shards_is_refused(lab, sharded, path):
    keys = (f"data.sets=[{{path: '{path}'}}]", "model.vocab=257")
    sharded.make_shards([0, 2])
    with pytest.raises(InputError, match="has 2 of its 4 shards"):
        submit(lab, *keys)
    sharded.make_shards([1, 3])
    assert len(open_datasets(submit(lab, *keys))[0].shards) == 4


def test_a_corpus_with_no_shard_yet_is_refused_beside_a_whole_one(lab, sharded):
    write_token_file("tokens/other", np.split(IDS, 1000), 119)
    with pytest.raises(InputError, match="has 0 of its 4 shards"):
        submit(lab, "data.sets=[tokens]")


@pytest.mark.parametrize("path", ["tokens/corpus/00000", "tokens/corpus/00002.bin", "tokens/corpus/0000[02]"])
def test_single_shards_can_be_named(lab, sharded, path):
    sharded.make_shards([0, 2])
    assert open_datasets(submit(lab, f"data.sets=[{{path: '{path}'}}]", "model.vocab=257"))


def test_a_run_that_has_lost_its_checksums_still_notices_a_write(lab):
    submission = submit(lab)
    (submission.path / "checksums.json").unlink()
    file = reader(submission)
    file.read(UNPROBED, 9)
    rewrite("web.bin")
    with pytest.raises(StorageError, match="was written"):
        file.read(UNPROBED, 9)
