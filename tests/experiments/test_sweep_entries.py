"""A sweep's command line and its file give the intended runs, under readable and safe names."""

import re
import time
from pathlib import Path

import pytest

from staffel.errors import InputError
from staffel.experiments.sweep.entries import Entry, read_entries, read_request, split_values
from staffel.experiments.sweep.naming import run_name


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-3, 3e-3", ["1e-3", "3e-3"]),
        ("[0.9,0.95],[0.9,0.99]", ["[0.9,0.95]", "[0.9,0.99]"]),
        ("[{path: [a, b], weight: 1}],[{path: c}]", ["[{path: [a, b], weight: 1}]", "[{path: c}]"]),
        ("${oc.env:A,1},2", ["${oc.env:A,1}", "2"]),
        (r"990\,5\,5", ["990,5,5"]),
        ("['a]', b],it's,Bob's", ["['a]', b]", "it's", "Bob's"]),
    ],
)
def test_values_are_split_only_at_their_own_commas(text, values):
    assert split_values(text) == values


def test_each_entry_of_a_file_meets_each_combination():
    Path("runs.yaml").write_text(
        "- &base {name: low, optim: {lr: 1e-3}}\n"
        "- <<: *base\n"
        "  name: mixed\n"
        "  data.sets: [{path: 'a,b', weight: null}, {path: 'null'}]\n"
    )
    entries, fixed = read_request(["train.seed=1,2", "+job.time=24:00:00"], Path("runs.yaml"))
    blend = 'data.sets=[{path: "a,b", weight: null}, {path: "null"}]'
    assert fixed == ["job.time=24:00:00"]
    assert {run_name(entry, ["train.seed"], lambda _: False): entry.overrides for entry in entries} == {
        "low_seed-1": ["optim.lr=1e-3", "train.seed=1"],
        "low_seed-2": ["optim.lr=1e-3", "train.seed=2"],
        "mixed_seed-1": ["optim.lr=1e-3", blend, "train.seed=1"],
        "mixed_seed-2": ["optim.lr=1e-3", blend, "train.seed=2"],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim.lr: 1", "is not a list of runs"),
        ("- optim.lr=1", "runs.yaml:1: a run takes `key: value` pairs"),
        ("- name: a\n- name: a", "runs.yaml:2: a already names the run at runs.yaml:1"),
        ("- name: ../a", "cannot name a run"),
        ("- optim.lr: 1\n  optim.lr: 2", "optim.lr is set already"),
    ],
)
def test_a_faulty_file_is_refused_with_its_line(text, message):
    Path("runs.yaml").write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        read_entries(Path("runs.yaml"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a=1,", "2"], "has an empty value"),
        (["a[0]=1", "a.0=2"], "a.0 is given twice"),
        (["a"], "is not an override"),
    ],
)
def test_a_faulty_command_line_is_refused(words, message):
    with pytest.raises(InputError, match=message):
        read_request(words)


def test_an_absurd_grid_is_refused_before_it_is_written_out():
    began = time.process_time()
    with pytest.raises(InputError, match="1,000,000,000,000 runs"):
        read_request([f"key{number}=0,1,2,3,4,5,6,7,8,9" for number in range(12)])
    assert time.process_time() - began < 5


def test_names_are_safe_short_and_distinct_whatever_the_values():
    values = ["/a/web", "/b/web", "../..", "$(rm x)", "é", "è", "x" * 999, "x" * 998, "[0.9, 0.95]", "", "-1", "a\nb"]
    names = []
    for value in values:
        names.append(run_name(Entry([f"data.sets.0.path={value}"]), ["data.sets.0.path"], names.__contains__))
    assert len(set(names)) == len(values)
    assert all(re.fullmatch(r"\w[A-Za-z0-9_.+-]{0,60}", name) for name in names)
    assert (names[0], names[8]) == ("0.path-web", "0.path-0.9-0.95")


def test_a_name_has_as_much_of_each_key_as_tells_it_from_the_others():
    entry = Entry(["optim.lr=1e-3", "train.seed=1", "validation.seed=2", "data.sets.code.weight=3"])
    keys = [override.partition("=")[0] for override in entry.overrides]
    assert run_name(entry, keys, lambda _: False) == "lr-1e-3_train.seed-1_validation.seed-2_code.weight-3"
