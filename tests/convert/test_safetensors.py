"""The safetensors header reader, against the format's own library."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from staffel.convert.hugging_face.safetensors_files import locate_tensors, write
from staffel.errors import StorageError

PATH = Path("model.safetensors")
WHOLE = safetensors.numpy.save({"a": np.arange(6, dtype="<f4").reshape(2, 3), "b": np.arange(4, dtype="<f2")})
TENSORS = arrays.arrays(st.sampled_from(["<f4", "<f2"]), arrays.array_shapes(max_side=3), elements=st.integers(-9, 9))


def ours():
    return {name: each.read(range(each.shape[0])).tolist() for name, each in locate_tensors(PATH).items()}


def theirs():
    return {name: each.tolist() for name, each in safetensors.numpy.load_file(PATH).items()}


def with_header(header, data=bytes(8)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape, offsets):
    return {"dtype": "F32", "shape": shape, "data_offsets": offsets}


@settings(max_examples=25)
@given(st.dictionaries(st.text('a.ü "\\', min_size=1), TENSORS, min_size=1, max_size=3))
def test_each_reads_what_the_other_writes(tensors):
    expected = {name: each.tolist() for name, each in tensors.items()}
    PATH.write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
    assert ours() == expected
    write(
        PATH,
        {name: (it.shape, "float32") for name, it in tensors.items()},
        [it.astype("<f4") for it in tensors.values()],
    )
    assert theirs() == expected


def test_a_file_that_is_cut_anywhere_is_refused():
    for size in range(len(WHOLE)):
        PATH.write_bytes(WHOLE[:size])
        with pytest.raises(StorageError, match=PATH.name):
            locate_tensors(PATH)


@pytest.mark.slow
@settings(max_examples=200)
@given(st.sampled_from(range(len(WHOLE) - 32)), st.sampled_from(b'0123456789-.,[]{}" \0\xff'))
def test_a_changed_header_is_refused_or_read_as_the_library_reads_it(place, byte):
    PATH.write_bytes(WHOLE[:place] + bytes([byte]) + WHOLE[place + 1 :])
    try:
        found = locate_tensors(PATH)
    except StorageError:
        return
    # The importer refuses other types by name.
    if {each.dtype for each in found.values()} == {"float32", "float16"}:
        assert ours() == theirs()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\xff" * 8 + b"{}", "claims a header of 18,446,744"),
        (with_header(b"[" * 100_000), "damaged"),
        (with_header({"a": entry([2**40, 2**40], [0, 8])}), "damaged"),
        (with_header({"a": entry([-1, -2], [0, 8])}), "damaged"),
        (with_header({"a": entry([1] * 5000 + [2], [0, 8])}), "damaged"),
        (with_header({"a": entry([4], [-8, 8])}), "damaged"),
        (with_header({"a": entry([2], [0, 8]), "b": entry([1], [4, 8])}), "damaged"),
    ],
    ids=["lfs", "length", "nesting", "size", "negative", "axes", "before", "overlap"],
)
def test_absurd_claims_are_refused(content, words):
    PATH.write_bytes(content)
    with pytest.raises(StorageError, match=words):
        locate_tensors(PATH)
