"""`staffel shuffle` keeps every document, mixes them across shards, and gives the same bytes however it was run."""

import os
import stat
from itertools import chain, count
from pathlib import Path

import numpy as np
import pytest
from support import staffel, staffel_json
from support.texts import documents, read_texts, write_jsonl

from staffel.data import partial_output
from staffel.data.provenance import Provenance
from staffel.data.shuffle import piles
from staffel.data.shuffle.shuffler import ShuffleTask
from staffel.data.tokenfile import TokenFile, write_token_file
from staffel.errors import StorageError

pytestmark = pytest.mark.slow


@pytest.fixture
def corpus():
    """Three shards of 700 documents, each of which starts with its number. One is long, and one is empty."""
    Path("in").mkdir()
    random = np.random.default_rng(0)
    docs = [[number, *random.integers(0, 60_000, random.integers(0, 30)).tolist()] for number in range(2100)]
    docs[5], docs[6] = [5] * 9000, []
    for shard in range(3):
        write_token_file(f"in/{shard}", docs[700 * shard :][:700], 60_000)
    return docs


@pytest.fixture
def small_memory(monkeypatch):
    """The corpus then takes three passes, and every step saves its progress."""
    monkeypatch.setattr(piles, "MEMORY_BYTES", 8192)
    monkeypatch.setattr(piles, "_MAX_PILES", 4)
    for module in (piles, partial_output):
        monkeypatch.setattr(module, "_SAVE_SECONDS", 0)
    monkeypatch.setattr(os, "fsync", lambda _: None)


def shuffled(prefix="out", seed=0, progress=lambda *_: None):
    ShuffleTask.of([f"in/{shard}" for shard in range(3)], prefix, seed).run(progress)
    return Path(f"{prefix}.bin").read_bytes(), Path(f"{prefix}.idx").read_bytes()


def test_the_same_documents_come_in_an_order_that_mixes_the_shards(corpus):
    result = staffel_json("shuffle", "in", "--output", "out")
    found = documents("out")
    assert sorted(found) == sorted(corpus)
    assert (result["documents"], result["tokens"]) == (len(corpus), sum(map(len, corpus)))
    numbers = np.array([each[0] for each in found if each])
    assert abs(np.corrcoef(numbers, np.arange(len(numbers)))[0, 1]) < 0.08
    assert abs(np.corrcoef(numbers[1:], numbers[:-1])[0, 1]) < 0.08
    assert sorted(path.name for path in Path().glob("*out*")) == ["out.bin", "out.idx", "out.shuffle.json"]


def test_the_order_depends_on_the_seed_and_not_on_the_memory(corpus, request):
    in_memory, other_seed = shuffled("a"), shuffled("b", seed=1)
    request.getfixturevalue("small_memory")
    assert shuffled("c") == in_memory != other_seed


class Kill(BaseException):
    pass


def dying_after(calls):
    counter = count()

    def progress(*_):
        if next(counter) == calls:
            raise Kill

    return progress


@pytest.mark.usefixtures("corpus", "small_memory")
def test_a_shuffle_continues_after_any_number_of_kills_and_a_torn_write():
    expected, kills = shuffled("whole"), 0
    while True:
        try:
            assert shuffled(progress=dying_after(2)) == expected
            break
        except Kill:
            kills += 1
            assert kills < 100
            assert not Path("out.idx").exists()
            for path in [*Path(".out.partial").rglob("*.ids"), Path(".out.partial/ids")]:
                path.write_bytes(path.read_bytes() + b"torn")
    assert kills > 20


@pytest.mark.usefixtures("corpus", "small_memory")
@pytest.mark.parametrize("calls", [5, 45])
@pytest.mark.parametrize("purged", ["*.ids", "*.entries", "mark.json", "marks", "ids", "lengths"])
def test_a_purge_of_its_temporary_files_costs_only_time(calls, purged):
    with pytest.raises(Kill):
        shuffled(progress=dying_after(calls))
    for path in Path(".out.partial").rglob(purged):
        path.unlink()
    assert shuffled() == shuffled("whole")


@pytest.mark.usefixtures("corpus", "small_memory")
def test_work_with_another_seed_is_not_mixed_in():
    with pytest.raises(Kill):
        shuffled(seed=1, progress=dying_after(45))
    assert shuffled() == shuffled("whole")


@pytest.mark.usefixtures("corpus")
def test_a_source_that_changes_meanwhile_is_refused():
    with pytest.raises(StorageError, match="has changed while it was read"):
        shuffled(progress=lambda *_: os.utime("in/1.bin", (1, 1)))
    assert not Path("out.idx").exists()


def test_megatrons_sentences_stay_together_and_narrow_ids_are_widened():
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder("sentences.bin", dtype=np.uint16)
    docs = [[[number], [65_535] * (number % 3), [7, 8]] for number in range(50)]
    for sentences in docs:
        builder.add_document(list(chain(*sentences)), list(map(len, sentences)))
    builder.finalize("sentences.idx")
    write_token_file("wide", [[70_000, 1]], 70_000)
    ShuffleTask.of(["sentences", "wide"], "out", 0).run()
    assert sorted(documents("out")) == sorted([[70_000, 1], *(list(chain(*each)) for each in docs)])


@pytest.mark.usefixtures("corpus")
def test_an_index_that_is_damaged_in_its_middle_is_refused():
    index = bytearray(Path("in/1.idx").read_bytes())
    index[34 + 4 * 300] += 1
    index[34 + 4 * 400] -= 1
    Path("in/1.idx").write_bytes(index)
    with pytest.raises(StorageError, match=r"in/1\.idx is damaged"):
        shuffled()


@pytest.mark.usefixtures("corpus")
def test_only_its_own_result_counts_as_done_and_no_source_is_replaced():
    staffel("shuffle", "in", "--output=out")
    assert "done already" in staffel("shuffle", "in/2", "in/*.bin", "--output=out").stderr
    assert "--overwrite" in staffel("shuffle", "in", "--output=out", "--seed=1", status=2).stderr
    before = Path("out.bin").read_bytes()
    staffel("shuffle", "in", "--output=out", "--seed=1", "--overwrite")
    assert Path("out.bin").read_bytes() != before
    for source, output in [("in/0", "in/0"), ("in", "in/all"), ("in/*", "in/all"), ("in/*.idx", "in/all")]:
        assert "outside it" in staffel("shuffle", source, "--output", output, "--overwrite", status=2).stderr
    assert "no .bin and .idx files" in staffel("shuffle", "nowhere", "--output=x", status=2).stderr


def test_the_provenance_and_the_permissions_carry_over_and_other_end_tokens_are_refused():
    for name, options in {"a": (), "b": (), "c": ("--eod=0",)}.items():
        staffel(
            "tokenize",
            write_jsonl(f"{name}.jsonl", [name, name * 2]),
            "--tokenizer=bytes",
            f"--output={name}",
            *options,
        )
    Path("a.bin").chmod(0o600)
    staffel("shuffle", "a", "b", "--output=out")
    record = Provenance.read("out", TokenFile.open("out").fingerprint)
    assert (record.tokenizer.name, record.documents, record.tokens) == ("bytes", 4, 10)
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path().glob("out.*")} == {0o600}
    assert "different end tokens" in staffel("shuffle", "a", "c", "--output=mixed", status=2).stderr


def test_tokenize_shuffles_across_its_files_and_leaves_nothing_behind():
    texts = [f"{name}{number}" for name in "ab" for number in range(60)]
    write_jsonl("text/a.jsonl", texts[:60])
    write_jsonl("text/b.jsonl", texts[60:])
    command = ("tokenize", "text", "--tokenizer=bytes", "--output=tokens/web")
    result = staffel_json(*command, "--shuffle")
    assert (result["documents"], result["tokenizer"]["name"]) == (120, "bytes")
    assert sorted(found := read_texts("tokens/web")) == sorted(texts)
    assert {text[0] for text in found[:20]} == {"a", "b"}
    assert not list(Path("tokens").glob(".*"))
    assert "done already" in staffel(*command, "--shuffle").stderr
    assert "--overwrite" in staffel(*command, status=2).stderr
    assert "--overwrite" in staffel(*command, "--shuffle", "--seed=1", status=2).stderr
