import codecs
import gzip
import io

import pytest

from staffel.text import decoded, decoded_stream

TEXT = "größe: 語 🙂\n"
SAVED = {
    "UTF-8": TEXT.encode(),
    "UTF-8 with a mark": TEXT.encode("utf-8-sig"),
    "UTF-16, little-endian": codecs.BOM_UTF16_LE + TEXT.encode("utf-16-le"),
    "UTF-16, big-endian": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "UTF-16 without a mark": TEXT.encode("utf-16-le"),
    "UTF-32": TEXT.encode("utf-32"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_and_a_packed_stream_give_the_text_that_was_saved(name):
    packed = gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(SAVED[name])))
    assert decoded(SAVED[name]) == decoded_stream(packed, "strict").read() == TEXT


def test_another_encoding_is_an_error_and_no_guess():
    with pytest.raises(UnicodeDecodeError):
        decoded("größe".encode("cp1252"))


def test_a_stream_is_not_read_ahead_to_its_end():
    raw = io.BytesIO(TEXT.encode() * 100_000)
    text = decoded_stream(io.BufferedReader(raw), "strict")
    assert text.readline() == TEXT
    assert raw.tell() < 300_000
