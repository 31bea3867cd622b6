import math
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from staffel.spec import notation


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("1e9", 10**9),
        ("1_000", 1000),
        ("4T", 4 * 10**12),
        ("1.5B", 15 * 10**8),
        ("010", 10),
        ("9007199254740993", 2**53 + 1),
    ],
)
def test_counts_are_exact(text, count):
    assert notation.parse_count(text) == count


@pytest.mark.parametrize("text", ["1.5", "1,000", "", "ten", "1e999", "0x10", "nan", "4Ti"])
def test_what_is_no_count_is_refused(text):
    with pytest.raises(ValueError, match="whole number"):
        notation.parse_count(text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("12h", 43200), ("30m", 1800), ("1h30m", 5400), ("1.5d", 129600), ("90 min", 5400), ("0", math.inf), ("30", 1800)],
)
def test_times_with_units(text, seconds):
    assert notation.parse_seconds(text) == seconds


@pytest.mark.parametrize("text", ["", "1:2:3:4", "12 hours", "-5", "1.5", "0s"])
def test_what_is_no_time_is_refused(text):
    with pytest.raises(ValueError, match="not a time"):
        notation.parse_seconds(text)


@pytest.mark.slow
@given(st.integers(1, 10**8))
def test_a_stored_time_reads_back(seconds):
    assert notation.parse_seconds(notation.format_seconds(seconds)) == seconds


@given(st.sets(st.integers(0, 300), min_size=1))
def test_an_index_list_reads_back(indices):
    assert notation.parse_indices(notation.format_indices(indices)) == sorted(indices)


@pytest.mark.parametrize("text", ["n[1-", "n[3-1]", "a b", "n[1-99999999999]", "n[]"])
def test_what_is_no_host_list_is_refused(text):
    with pytest.raises(ValueError, match=r"is not a"):
        notation.expand_hosts(text)


@given(st.integers(0, 999), st.integers(0, 99), st.integers(0, 99), st.integers(1, 99))
def test_each_form_of_a_time_means_what_sbatchs_manual_says(d, h, m, s):
    forms = {
        f"{s}": timedelta(minutes=s),
        f"{m}:{s}": timedelta(minutes=m, seconds=s),
        f"{h}:{m:02}:{s:02}": timedelta(hours=h, minutes=m, seconds=s),
        f"{d}-{s}": timedelta(days=d, hours=s),
        f"{d}-{h}:{s}": timedelta(days=d, hours=h, minutes=s),
        f"{d}-{h}:{m}:{s}": timedelta(days=d, hours=h, minutes=m, seconds=s),
        f"{d}D {h}h{m} min {s}s": timedelta(days=d, hours=h, minutes=m, seconds=s),
    }
    assert {text: timedelta(seconds=notation.parse_seconds(text)) for text in forms} == forms


@given(st.integers(0, 9 * 10**6), st.sampled_from([("", 0), ("k", 3), ("M", 6), ("B", 9), (" T", 12)]))
def test_a_count_is_the_same_in_each_notation(count, unit):
    suffix, zeros = unit
    whole = count * 10**zeros
    assert {notation.parse_count(text) for text in (f"{count}{suffix}", f"{count}e{zeros}", f"{whole:_}")} == {whole}


@given(st.text("0123456789_.,:-+eEkTdhms []n\u0663", max_size=12))
def test_any_text_gives_a_value_that_can_be_stored_or_a_remedy(text):
    for parse, write in (
        (notation.parse_count, str),
        (notation.parse_number, repr),
        (notation.parse_seconds, notation.format_seconds),
        (notation.parse_indices, notation.format_indices),
        (notation.expand_hosts, ",".join),
    ):
        try:
            value = parse(text)
        except ValueError as error:
            assert str(error).startswith(("is ", "names "))
        else:
            assert parse(write(value)) == value
