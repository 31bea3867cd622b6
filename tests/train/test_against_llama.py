"""transformers' Llama and torch's AdamW share no code with the trainer."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from support import largest_gap, rank_faults, series
from support.llama import BATCH, LAYERS, MODEL, SEQ, as_llama, read_weights

pytestmark = pytest.mark.slow


@pytest.fixture
def initial_weights(lab):
    def after_a_step_at_rate_zero(*overrides):
        run = lab.train(*overrides, "train.steps=1", "optim.lr=0", "optim.min_lr=0")
        return read_weights(run.checkpoints / "step_0000001")

    return after_a_step_at_rate_zero


@pytest.mark.parametrize("tied", [True, False])
def test_one_rank_follows_llama_from_the_same_weights(lab, initial_weights, tmp_path, tied, record_property):
    overrides = (*MODEL, f"model.tied={tied}")
    run = lab.train(*overrides, rank_fault=partial(rank_faults.record_samples, tmp_path / "samples"))
    batches = torch.from_numpy(np.fromfile(tmp_path / "samples", np.int64)).view(10, BATCH, SEQ + 1)

    model = as_llama(initial_weights(*overrides), tied)
    groups = [
        {"params": [each for each in model.parameters() if each.dim() == dim], "weight_decay": decay}
        for dim, decay in ((2, 0.5), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8)
    losses, norms = [], []
    for step, batch in enumerate(batches, 1):
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * step if step <= 3 else 3e-4 + 2.7e-3 * (1 + math.cos(math.pi * (step - 3) / 7)) / 2
        loss = torch.nn.functional.cross_entropy(model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.5).item())
        optimizer.step()
        losses.append(loss.item())

    record_property("largest_gap", float(largest_gap(series(run), losses)))
    assert series(run) == pytest.approx(losses, abs=1e-5, rel=0)
    assert series(run, "grad_norm") == pytest.approx(norms, rel=1e-4)


def test_initial_weights_are_the_same_bits_in_another_layout_and_have_the_stated_spread(initial_weights):
    big = ("model.vocab=700", "model.ffn=320")
    one = initial_weights(*big)
    many = initial_weights(*big, "job.ranks_per_node=4", "parallel.tensor=2", "parallel.pipeline=2")
    assert one.keys() == many.keys()
    assert all(torch.equal(one[key], many[key]) for key in one)
    embedding = one["embedding.word_embeddings.weight"]
    fc1, fc2 = (one[f"decoder.layers.mlp.linear_{name}.weight"] for name in ("fc1", "fc2"))
    assert embedding[:700].std() == pytest.approx(0.1, rel=0.03)
    assert not embedding[700:].any()
    assert fc2.std() == pytest.approx(0.1 / math.sqrt(2 * LAYERS), rel=0.03)
    assert len(fc1.flatten(0, 1).unique(dim=0)) == LAYERS * 640
