import dataclasses
import json
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from staffel.data.corpus.datasets import Dataset, Shard
from staffel.data.corpus.sample_order import DataPosition, SampleOrder, permute
from staffel.data.tokenfile import write_token_file
from staffel.errors import InputError

weights = st.dictionaries(st.sampled_from("abc"), st.sampled_from([0.1, 0.25, 1, 3, 4]), min_size=1)


@given(st.integers(1, 300), st.integers(0, 2**62))
def test_a_permutation_gives_each_index_once(size, key):
    assert sorted(permute(index, size, key) for index in range(size)) == list(range(size))


def test_a_permutation_scatters_neighbours_and_differs_by_key():
    one, other = (np.array([permute(index, 5000, key) for index in range(5000)]) for key in (1, 2))
    for first, second in ((np.arange(5000), one), (one[:-1], one[1:]), (one, other)):
        assert abs(np.corrcoef(first, second)[0, 1]) < 0.05


@pytest.mark.slow
@given(st.lists(st.tuples(weights, st.integers(0, 60)), min_size=1, max_size=4))
def test_each_window_comes_once_an_epoch_through_any_changes_of_weights(phases):
    windows, position, seen = {"a": 7, "b": 16, "c": 1}, DataPosition(), defaultdict(list)
    for blend, samples in phases:
        position = DataPosition.from_json(json.loads(json.dumps(dataclasses.asdict(position)))).with_blend(blend)
        order = SampleOrder(position, windows, seed=1)
        for sample in range(position.samples, position.samples + samples):
            name, window = order.locate(sample)
            seen[name].append(window)
        position = position.advanced(samples)
    for name, drawn in seen.items():
        assert position.consumed_samples()[name] == len(drawn)
        for start in range(0, len(drawn), windows[name]):
            epoch = drawn[start : start + windows[name]]
            assert len(set(epoch)) == len(epoch)


def test_every_stretch_of_samples_holds_the_blend():
    blend = {"a": 0.613, "b": 0.38, "c": 0.007}
    order = SampleOrder(DataPosition().with_blend(blend), dict.fromkeys(blend, 10**9), seed=1)
    for start in (0, 77, 10**12):
        names = [order.locate(sample)[0] for sample in range(start, start + 1024)]
        assert all(abs(names.count(name) - share * 1024) < 2 for name, share in blend.items())


def test_epochs_differ_in_order():
    order = SampleOrder(DataPosition().with_blend({"a": 1}), {"a": 50}, seed=1)
    assert [order.locate(sample) for sample in range(50)] != [order.locate(sample) for sample in range(50, 100)]


def test_the_order_that_stored_runs_depend_on_does_not_change():
    order = SampleOrder(DataPosition().with_blend({"a": 0.7, "b": 0.3}), {"a": 976_562_500, "b": 1000}, seed=42)
    assert [order.locate(sample) for sample in (0, 1, 2, 10**9 + 1)] == [
        ("a", 424067201),
        ("b", 385),
        ("a", 35138553),
        ("b", 838),
    ]


def test_a_dataset_is_the_same_under_any_name_and_order_of_its_shards():
    shards = [Shard.from_megatron_split(write_token_file(str(n), [np.arange(n, n + 20)], 99), 0) for n in (0, 20, 40)]
    one, other = Dataset("one", 1, shards), Dataset("other", 1, shards[::-1])
    assert one.fingerprint == other.fingerprint
    assert one.training(50).window(0, 99).tolist() == other.training(50).window(0, 99).tolist()


def test_an_id_beyond_the_vocabulary_is_caught_as_it_is_read():
    stream = Dataset("a", 1, [Shard.from_megatron_split(write_token_file("a", [np.arange(20)], 99), 0)]).training(4)
    assert stream.window(1, vocab=10).tolist() == [4, 5, 6, 7, 8]
    with pytest.raises(InputError, match=r"a\.bin holds token id 12"):
        stream.window(2, vocab=10)
