"""The logits that the trainer itself computes in a step, to hold against transformers'."""

import itertools
import os
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch


def _record(directory, step, halts):
    from megatron.core import parallel_state

    from staffel.train.model.gpt import GPT
    from support.rank_faults import before_step

    forward, loss, numbers, now = GPT.forward, GPT.compute_language_model_loss, itertools.count(), {}

    def noting_forward(model, tokens, *arguments, **keywords):
        now["tokens"] = tokens
        return forward(model, tokens, *arguments, **keywords)

    def noting_loss(model, labels, logits, *arguments, **keywords):
        if now.get("is_due"):
            name = f"{parallel_state.get_data_parallel_rank()}-{next(numbers)}"
            path = directory / f"{name}.{parallel_state.get_tensor_model_parallel_rank()}"
            torch.save((now["tokens"].clone(), logits.detach().transpose(0, 1).clone()), path)
            if halts:
                os._exit(1)
        return loss(model, labels, logits, *arguments, **keywords)

    GPT.forward, GPT.compute_language_model_loss = noting_forward, noting_loss
    before_step(step, lambda _: now.update(is_due=True))


def train_noting_logits(lab, *overrides, step, spec=None, halts=False):
    """The run, and the tokens and logits of its last step. They come from the weights of the step before.

    `halts` ends the run after one forward pass, which spares a large model its backward pass and its saves.
    """
    directory = Path(tempfile.mkdtemp(dir=lab.root))
    settings = (f"run_dir={lab.new_run_dir()}", f"train.steps={step}", "train.chunked_loss=false")
    submission = lab.freeze(spec or lab.spec, *settings, "validation.every_steps=0", *overrides)
    run = lab.supervise(submission, "failed" if halts else "finished", partial(_record, directory, step, halts))
    parts = defaultdict(list)
    for path in sorted(directory.iterdir()):
        parts[path.stem].append(torch.load(path))
    tokens = torch.cat([shares[0][0] for shares in parts.values()])
    logits = torch.cat([torch.cat([logits for _, logits in shares], -1) for shares in parts.values()])
    return run, tokens, logits[..., : submission.spec().model.vocab].float()


def batch_of_step(submission, step):
    """One rank's tokens and labels, as lists. It must run `in_own_process`."""
    from staffel.data.corpus.datasets import initial_blend, open_datasets
    from staffel.data.corpus.sample_order import DataPosition
    from staffel.train import world
    from staffel.train.batches import BatchReader
    from support.probes import alone

    spec, datasets = submission.spec(), open_datasets(submission)
    alone()
    world.form_groups(spec)
    batch = BatchReader(spec, datasets, DataPosition().with_blend(initial_blend(datasets))).training(
        (step - 1) * spec.train.global_batch
    )
    return batch.tokens.tolist(), batch.labels.tolist()


def without_a_model(lab, seq=32):
    """The lab's spec, with the shape left to `init_from`."""
    lines = [f"model: {{seq: {seq}}}" if it.startswith("model:") else it for it in lab.spec.read_text().splitlines()]
    (path := lab.root / f"shapeless-{seq}.yaml").write_text("\n".join(lines))
    return path


def load(source):
    """With no custom code, and with every weight used and none made up."""
    from transformers import AutoModelForCausalLM

    model, facts = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    assert not any(facts.values()), facts
    return model


@torch.no_grad()
def gap(model, tokens, logits):
    assert logits.std() > 0.1
    return (model(tokens).logits - logits).abs().max().item()
