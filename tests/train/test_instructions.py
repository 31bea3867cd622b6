"""Training on packed examples, against transformers on each example alone."""

import itertools
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from support import rank_faults, series, staffel
from support.chats import ADDED, TEMPLATE, conversations, write_chats, write_tokenizer
from support.lab import layout
from support.llama import BATCH, MODEL, SEQ, as_llama, read_weights

from staffel.data.corpus.datasets import open_datasets
from staffel.data.tokenfile import write_token_file

pytestmark = pytest.mark.slow
START, END, ASSISTANT = (ADDED.index(each) for each in ("<go>", "<end>", "<a>"))
CHATS, HELD_OUT = conversations(120), 12


@pytest.fixture(scope="module")
def options(lab):
    chats, tokenizer = write_chats(lab.root / "chats.jsonl", CHATS), write_tokenizer(lab.root / "characters")
    keys = ("train.steps=3", "optim.decay_steps=10", "checkpoint.keep_every=1")
    return (*MODEL, f"data.sets=[{chats}]", f"data.tokenizer={tokenizer}", *keys)


@pytest.fixture(scope="module")
def examples(lab, options):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(lab.root / "characters")
    return [tuple(tokenizer.apply_chat_template(each, tokenize=True, return_dict=False)) for each in CHATS]


def recorded(lab, path, *options):
    run = lab.train(*options, rank_fault=partial(rank_faults.record_samples, path))
    return run, np.fromfile(path, np.int64).reshape(-1, SEQ + 1)


@pytest.fixture(scope="module")
def one_rank(lab, options, tmp_path_factory):
    return recorded(lab, tmp_path_factory.mktemp("instructions") / "samples", *options)


def examples_in(rows):
    """The padding has the start token's id."""
    return [tuple(it.tolist()) for row in rows for it in np.split(row, np.flatnonzero(row == START)) if len(it) > 1]


def with_labels(ids):
    labels, is_answer = [], False
    for id_ in ids:
        labels.append(id_ if is_answer else -100)
        is_answer = id_ == ASSISTANT or (is_answer and id_ != END)
    return ids, labels


def loss_of_each_alone(model, pairs):
    counts = [sum(label != -100 for label in labels[1:]) for _, labels in pairs]
    losses = [model(torch.tensor([ids]), labels=torch.tensor([labels])).loss for ids, labels in pairs]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def llama_at(run, step):
    return as_llama(read_weights(run.checkpoints / f"step_{step:07}"), tied=True)


def test_loss_and_gradient_are_transformers_on_each_example_alone(one_rank, examples):
    run, rows = one_rank
    batch, llama = examples_in(rows[BATCH : 2 * BATCH]), llama_at(run, 1)
    assert len(batch) > BATCH and set(batch) < set(examples)
    (loss := loss_of_each_alone(llama, list(map(with_labels, batch)))).backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in llama.parameters()])
    assert (series(run)[1], series(run, "grad_norm")[1]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)


def test_an_epoch_has_each_example_once_and_validation_has_the_others(one_rank, examples):
    run, rows = one_rank
    epoch = open_datasets(run.last_submission())[0].training(SEQ).windows
    trained = examples_in(rows[:epoch])
    held_out = set(examples) - set(trained)
    assert (len(trained), len(held_out)) == (len(examples) - HELD_OUT, HELD_OUT)
    loss = loss_of_each_alone(llama_at(run, 3), list(map(with_labels, held_out)))
    assert series(run, "validation_loss") == pytest.approx([loss.item()], abs=1e-5)


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(layout(4, pipeline=2), id="pp2-dp2"),
        pytest.param(layout(4, tensor=2, context=2), id="tp2-cp2", marks=pytest.mark.long),
        pytest.param(layout(4, pipeline=4), id="middle-stages", marks=pytest.mark.long),
    ],
)
def test_the_losses_do_not_depend_on_the_layout(lab, options, one_rank, overrides):
    run = lab.train(*options, *overrides, "checkpoint.keep_every=0")
    for field in ("loss", "validation_loss", "grad_norm"):
        assert series(run, field) == pytest.approx(series(one_rank[0], field), abs=1e-5, rel=1e-5)


@pytest.mark.long
def test_a_branch_goes_on_bit_for_bit_without_the_file_and_without_its_parent(lab, options, one_rank, tmp_path):
    chats = write_chats(tmp_path / "chats.jsonl", CHATS)
    parent = lab.train(*options, f"data.sets=[{chats}]", "train.steps=1")
    chats.unlink()
    branch = lab.freeze(parent.path, "train.steps=3", branch="more-chats")
    shutil.rmtree(parent.path)
    assert series(lab.supervise(branch))[-2:] == series(one_rank[0])[1:]


def test_in_a_blend_each_token_of_plain_text_counts_like_one_of_an_answer(lab, options, tmp_path):
    random = np.random.default_rng(0)
    documents = [np.append(random.integers(10, 30, size=length), END) for length in random.integers(1, 30, size=99)]
    write_token_file(str(tmp_path / "plain"), documents, 119)
    sets = f"data.sets=[{lab.root}/chats.jsonl, {tmp_path}/plain]"
    run, rows = recorded(lab, tmp_path / "samples", *options, sets, "train.steps=2")
    pairs = list(map(with_labels, examples_in(row for row in rows[BATCH:] if row[0] == START)))
    plain = [row.tolist() for row in rows[BATCH:] if row[0] != START]
    assert pairs and plain
    for row in plain:
        borders = sorted({0, SEQ, *(place + 1 for place in range(SEQ) if row[place] == END)})
        pairs += [(row[first : end + 1],) * 2 for first, end in itertools.pairwise(borders)]
    assert series(run)[1] == pytest.approx(loss_of_each_alone(llama_at(run, 1), pairs).item(), abs=1e-5)


@pytest.mark.long
def test_an_export_has_the_template_that_the_examples_were_rendered_with(lab, options, tmp_path):
    import transformers

    (own := tmp_path / "own.jinja").write_text("Hear: " + TEMPLATE)
    run = lab.train(*options, f"data.chat_template={own}", "model.seq=40", "train.steps=1")
    staffel("export", run.path, "model")
    assert (
        transformers.AutoTokenizer.from_pretrained("model").apply_chat_template(CHATS[0], tokenize=False)[:6]
        == "Hear: "
    )


def test_check_runs_on_examples(lab, options):
    assert lab.check(*options, "train.epochs=9").spec().train.document_attention
