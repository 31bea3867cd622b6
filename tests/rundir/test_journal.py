"""The readers of journals and logs, on what crashes, editors and other programs leave in a file."""

import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from staffel.run.directory import Run
from staffel.run.files import journal
from staffel.run.files.journal import Follower, parsed_once, tail

JUNK = st.sampled_from(
    [
        *(b"", b"\xff\xfe", b"\x1b[2J", b"[" * 2000, b"9" * 5000, b"null", b'"text"', b"[1]", b"{}", b"1,2"),
        *(b'{"step": 7, "attempt": 1, "lo', b'{"step": 7, "attempt": 1, "name": "\xc3"}', b'{"step": 7, "mmlu": 0.3}'),
        *(b'{"step": "7", "attempt": 1}', b'{"step": true, "attempt": 1}', b'{"step": -7, "attempt": 1}'),
        *(b'{"event": "ended"}', b'{"event": 1, "time": 1}', b'{"event": "ended", "time": NaN}'),
    ]
)
BEFORE = st.sampled_from([b"", b"\xef\xbb\xbf", b"\0" * 9, b'{"step": 7, "att' + b"\0" * 300])
LINES = st.lists(st.tuples(st.lists(JUNK, max_size=2), BEFORE, st.sampled_from([b"\n", b"\r\n"])), max_size=6)


def step(number):
    return {"step": number, "attempt": 1, "event": "saved", "time": 1.5}


def everything(book):
    new_records = book.follower()
    with parsed_once():
        yield from (book.read(), book.read())
    yield from (book.read(), book.recent(), new_records(), [each for *_, each in book.located(0)])
    yield [each for block in list(book.blocks_from_end())[::-1] for each in block]
    yield list(book.backwards('"attempt"', 1 << 30))[::-1]


@settings(max_examples=60)
@given(LINES, st.sampled_from(["events", "metrics"]), st.integers(1, 400))
def test_every_reader_finds_exactly_the_whole_records_among_junk(tmp_path_factory, lines, name, portion_bytes):
    book, written = getattr(Run(tmp_path_factory.getbasetemp()), name), [step(it + 1) for it in range(len(lines))]
    text = b"".join(
        b"".join(each + end for each in junk) + before + json.dumps(record).encode() + end
        for record, (junk, before, end) in zip(written, lines, strict=True)
    )
    book.path.write_bytes(b"")
    new_records, followed = book.follower(), []
    with book.path.open("ab", buffering=0) as file, parsed_once():
        for start in range(0, len(text), portion := max(portion_bytes, len(text) // 10)):
            file.write(text[start : start + portion])
            followed += new_records()
            book.read()
        assert followed == book.read() == book.samples(1000) == written
    assert all(found == written for found in everything(book))
    assert [each for block in list(book.blocks_from_end(portion_bytes))[::-1] for each in block] == written


def test_a_half_written_line_hides_no_other(tmp_path):
    book = Run(tmp_path).metrics
    book.append(step(1))
    new_records = book.follower()
    with book.path.open("a") as file:
        file.write('{"step": 2, "lo')
    assert book.read() == new_records() == [step(1)]
    book.append(step(3))
    assert book.read() == [step(1), step(3)]
    assert new_records() == [step(3)]


@pytest.mark.parametrize(("filling", "end"), [(b"x", b"\n"), (b"\0", b"")], ids=["text", "hole"])
def test_an_endless_line_costs_bounded_memory_and_hides_no_other(tmp_path, monkeypatch, filling, end):
    monkeypatch.setattr(journal, "LONGEST_LINE_BYTES", 1 << 16)
    book = Run(tmp_path).metrics
    book.append(step(1))
    with book.path.open("ab") as file:
        file.write(filling * (1 << 23))
    tracemalloc.start()
    try:
        assert all(found == [step(1)] for found in everything(book))
        Follower(book.path).new_lines(is_last=True)
        assert tracemalloc.get_traced_memory()[1] < 1 << 21
    finally:
        tracemalloc.stop()
    with book.path.open("ab") as file:
        file.write(end + json.dumps(step(2)).encode() + b"\n")
    assert all(found[-1] == step(2) for found in everything(book))


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.text("aü語 \t", min_size=1), st.sampled_from(["\n", "\r\n", "\0\0", "\n\0"]))), st.booleans()
)
def test_a_logs_lines_are_the_same_however_they_end(tmp_path_factory, lines, has_mark):
    (path := tmp_path_factory.getbasetemp() / "log").write_bytes(
        "".join(map("".join, lines)).encode("utf-8-sig" if has_mark else "utf-8")
    )
    assert tail(path, 1000) == Follower(path).new_lines(is_last=True) == [text for text, _ in lines]
