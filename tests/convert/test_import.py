"""Hugging Face models in the trainer, against transformers' own logits."""

import errno
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import staffel
from support.lab import layout
from support.logits import gap, load, train_noting_logits, without_a_model

from staffel.convert.hugging_face.tokenizer_files import write_files
from staffel.convert.pretrained import model_layer
from staffel.errors import InputError
from staffel.run.events import Ended
from staffel.spec.findings import Findings
from staffel.workloads.megatron.export_setup import tokenizer_for_export

pytestmark = pytest.mark.slow
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"num_hidden_layers": 4, "hidden_size": 48, "intermediate_size": 80, "vocab_size": 300}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "rms_norm_eps": 1e-3, "eos_token_id": None}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 0.5, "high_freq_factor": 2.0}
LLAMA3 |= {"original_max_position_embeddings": 16, "rope_theta": 700.0}


def publish(directory, family, dtype=torch.float32, **settings):
    """A random model, whose norms are not 1 and whose biases are not 0."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | HEADS | settings))
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, float("norm" in name), 0.15)
    model.to(dtype).save_pretrained(directory, max_shard_size="100KB")
    return directory


def edit_config(directory, **changes):
    (path := directory / "config.json").write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "settings", "ranks"),
    [
        ("llama", {"rope_parameters": LLAMA3, "attention_bias": True}, layout(2, pipeline=2, virtual_pipeline=2)),
        ("mistral", {"sliding_window": 32, "dtype": torch.bfloat16}, layout(2)),
        ("qwen2", {"tie_word_embeddings": True}, layout(4, tensor=2, pipeline=2)),
        ("qwen3", {"head_dim": 16, "dtype": torch.float16}, layout(2, tensor=2)),
    ],
)
def test_each_family_gives_transformers_logits_and_comes_back_the_same(lab, tmp_path, family, settings, ranks):
    source = publish(tmp_path / "source", family, **settings)
    overrides = ("init_from=source", "optim.lr=0", "optim.min_lr=0", *ranks)
    run, tokens, logits = train_noting_logits(lab, *overrides, step=1, spec=without_a_model(lab))
    assert gap(load(source), tokens, logits) < 2e-5
    assert run.last_submission().spec().init_from.path == str(source)
    staffel("export", run.path, "back", "--no-tokenizer")
    assert type(back := load(tmp_path / "back")) is type(load(source))
    assert gap(back, tokens, logits) < 2e-5


@pytest.mark.long
def test_an_old_model_in_a_pickle_on_another_file_system_loads_after_its_source_is_gone(lab, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError(errno.EXDEV, "Invalid cross-device link")))
    model = load(publish(tmp_path / "source", "llama", tie_word_embeddings=True))
    for path in tmp_path.glob("source/model*"):
        path.unlink()
    torch.save(model.state_dict(), tmp_path / "source/pytorch_model.bin")
    edit_config(tmp_path / "source", rope_parameters=None, rope_theta=10_000)
    submission = lab.freeze(without_a_model(lab), "init_from=source", "run_dir=run")
    shutil.rmtree(tmp_path / "source")
    _, tokens, logits = train_noting_logits(
        lab, f"init_from={submission.run.init_from_dir}", step=1, spec=without_a_model(lab)
    )
    assert gap(model, tokens, logits) < 2e-5


@pytest.mark.long
def test_smollm2_at_pp2_gives_transformers_logits_at_late_positions_too(lab, tmp_path, record_property):
    from transformers import AutoTokenizer

    (tmp_path / "text.jsonl").write_text((json.dumps({"text": Path(json.__file__).read_text()}) + "\n") * 4)
    staffel("tokenize", "text.jsonl", "--tokenizer", SMOLLM2, "--output", "text")
    data = (f"data.root={tmp_path}", "data.sets=[{path: text}]", "validation.split=0")
    ranks = ("job.ranks_per_node=2", "parallel.pipeline=2", "train.global_batch=1", "train.micro_batch=1")
    overrides = (f"init_from={SMOLLM2}", *data, *ranks)
    run, tokens, logits = train_noting_logits(lab, *overrides, step=1, spec=without_a_model(lab, 1024), halts=True)
    record_property("largest_gap", largest := gap(load(SMOLLM2), tokens, logits))
    assert largest < 1e-4

    write_files(tokenizer_for_export(run.last_submission(), None, pytest.fail), tmp_path / "back")
    chat = [{"role": "user", "content": "Wie spät ist es?"}]
    ours, theirs = (AutoTokenizer.from_pretrained(it).apply_chat_template(chat) for it in (tmp_path / "back", SMOLLM2))
    assert ours["input_ids"] == theirs["input_ids"]


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("mistral"), "mistral", sliding_window=32)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "Gemma2ForCausalLM is not supported"),
        ({"architectures": ["MistralForSequenceClassification"]}, "MistralForSequenceClassification is not"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "rope_type=dynamic"),
        ({"hidden_act": "gelu", "partial_rotary_factor": 0.5}, "hidden_act=gelu and partial_rotary_factor=0.5"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"hidden_size": "wide"}, "does not give hidden_size"),
    ],
)
def test_what_the_trainer_cannot_compute_is_refused_by_name(mistral, tmp_path, changes, words):
    edit_config(shutil.copytree(mistral, tmp_path / "odd"), **changes)
    assert model_layer("odd", None, "here", findings := Findings()) == []
    assert words in findings.errors[0]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("model.rope_layers=[1,0]", r"model.rope_layers=\[1,0\], and .* has \[1\]"),
        ("model.query_groups=2", r"model.query_groups=2, and .* has 4. Leave it out"),
        ("megatron.softmax_scale=0.5", "softmax_scale=0.5, and .* has false"),
        ("init_from.load=all", "no optimizer state"),
        ("init_from.step=3", "has no steps"),
        ("init_from.path=./nowhere", "no run, no directory"),
    ],
)
def test_a_spec_that_contradicts_the_model_is_refused_before_it_queues(lab, mistral, setting, words):
    with pytest.raises(InputError, match=words):
        lab.freeze(without_a_model(lab), f"init_from.path={mistral}", "run_dir=run", setting)


def test_a_run_that_has_not_trained_is_checked_again_and_may_start_from_its_own_copy(lab, mistral):
    run = lab.freeze(without_a_model(lab), f"init_from.path={mistral}", "run_dir=run").run
    run.require_submission().record(Ended(state="failed", cause="memory", detail=""))
    with pytest.raises(InputError, match=r"Set model\.window\.size=32"):
        lab.freeze(run.path, "model.seq=33", "model.window.size=null")
    lab.freeze(run.path, f"init_from.path={run.init_from_dir}")
    weights = [[file.read_bytes() for file in sorted(it.glob("*.safetensors"))] for it in (run.init_from_dir, mistral)]
    assert weights[0] == weights[1] != []


def test_weights_that_are_cut_short_or_not_the_configs_are_refused_before_it_queues(lab, mistral, tmp_path):
    edit_config(source := shutil.copytree(mistral, tmp_path / "odd"), num_hidden_layers=3)
    with pytest.raises(InputError, match=r"no place for model\.layers\.3"):
        lab.freeze(without_a_model(lab), "init_from=odd", "run_dir=run")
    (shard := next(source.glob("*.safetensors"))).write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(InputError, match=f"{shard.name} is cut short"):
        lab.freeze(without_a_model(lab), "init_from=odd", "run_dir=run")


@pytest.mark.long
def test_another_runs_bf16_weights_load_from_a_fast_checkpoint_of_another_layout(lab, tmp_path):
    short = ("train.steps=2", "checkpoint.every_steps=1", "validation.every_steps=0", "train.global_batch=12")
    parent = lab.train(*short, "train.precision=bf16", "optim.lr=5e-2", *layout(2, tensor=2))
    assert "in bfloat16" in staffel("export", parent.path, "parent", "--step=1", "--no-tokenizer").stdout
    origin = (f"init_from.path={parent.path}", "init_from.step=1")
    _, tokens, logits = train_noting_logits(lab, *origin, *layout(2, pipeline=2), step=1)
    assert gap(load(tmp_path / "parent"), tokens, logits) < 2e-5
