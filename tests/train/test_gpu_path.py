"""What can be known about the GPU path without a GPU."""

import dataclasses
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from benchmarks.step_trace import staffel_step
from megatron.core import tensor_parallel
from support import ROOT, full_size, probes
from support.forking import in_own_process
from support.lab import layout
from support.planning import load_plan_spec

from staffel.errors import InputError
from staffel.models.parameters import total_parameters
from staffel.models.training_rules import validate
from staffel.report.status.run_status import read_status
from staffel.spec.findings import Findings
from staffel.spec.loading.load import load_spec
from staffel.spec.validation.megatron_fields import check_megatron_needs, check_megatron_values, field_table
from staffel.train.kernels import tensor_overlap
from staffel.train.model import config, gpt
from staffel.train.optimizers import adamw
from staffel.train.patches import megatron_core

EXPERTS = "model.experts={count: 8, ffn: 24, shared_ffn: 16, dense_layers: 1, groups: 2, bias: true, z_loss: 0.01}"


@pytest.fixture
def teuken():
    return load_spec(Path(ROOT / "configs/teuken7b.yaml"), [], Findings(dry_run=True))[0]


@pytest.fixture
def engine(monkeypatch):
    """A stand-in for Transformer Engine, on GPUs that can multicast. It has the names of releases 2.9 to 2.11."""
    package = mock.Mock()
    engine, extensions = package.pytorch, package.pytorch.cpp_extensions
    extensions.device_supports_multicast.return_value, extensions.ubuf_built_with_mpi.return_value = True, False
    modules = {"": package, ".pytorch": engine, ".pytorch.module": engine.module, ".pytorch.cpp_extensions": extensions}
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, f"transformer_engine{name}", module)
    monkeypatch.setattr(config.importlib.util, "find_spec", lambda name: object())
    # megatron's configuration asks only whether the fused RoPE could be imported.
    monkeypatch.setattr("megatron.core.models.common.embeddings.rope_utils.fused_apply_rotary_pos_emb", object())
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return engine


@pytest.mark.slow
def test_the_full_teuken_builds_on_512_ranks_with_its_published_size(teuken):
    assert teuken.ranks == 512
    first, last = (in_own_process(probes.parameters_of_rank, teuken, rank) for rank in (0, 511))
    total = sum(teuken.parallel.tensor * stage["sharded"] + stage["replicated"] for stage in (first, last))
    assert total == 7_453_544_448 == total_parameters(teuken)
    assert last["tied copy"] == 250_880 * 4096 // 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "rank"),
    [
        (layout(1), 0),
        (("train.precision=bf16", "model.dropout=0.1", *layout(8, tensor=2, context=2, recompute="full")), 3),
        (("train.precision=fp16", "model.tied=false", *layout(2, tensor=2, sequence=False, recompute="selective")), 1),
        (("train.precision=bf16", *layout(8, tensor=2, pipeline=2)), 0),
        (("train.precision=bf16", *layout(8, tensor=2, pipeline=2, virtual_pipeline=2)), 7),
        ((EXPERTS, "optim.name=muon", "train.precision=bf16", *layout(4, expert=2, tensor=2, recompute="full")), 3),
    ],
    ids=["one-rank", "bf16-tp-cp-dp", "fp16-tp", "first-stage", "last-stage-interleaved", "experts-muon"],
)
def test_a_whole_step_leaves_no_tensor_on_the_host(lab, overrides, rank):
    submission = lab.freeze(lab.spec, *overrides, "train.micro_batch=2", "train.global_batch=8", "validation.batches=1")
    assert in_own_process(probes.step_off_the_host, submission, rank) > 1000


@pytest.mark.long
@pytest.mark.parametrize(
    ("optimizer", "rank"),
    [("adamw", 255), ("muon", 0)],
)
def test_the_full_30b_a3b_leaves_no_tensor_on_the_host_and_waits_only_for_its_counts(lab, optimizer, rank):
    """The dispatcher's one wait in each layer is not counted, since `route_evenly` stands in for it."""
    spec = load_plan_spec(f"optim.name={optimizer}", target="qwen3-30b-a3b")
    spec.train.global_batch = spec.data_parallel * spec.parallel.pipeline * spec.train.micro_batch
    assert (spec.ranks, spec.model.layers, spec.model.experts.count) == (256, 48, 128)
    counts = in_own_process(staffel_step, full_size.submission_of(lab, spec), rank)
    assert counts["host waits"] == 3
    assert counts["collective bytes"] > 1e10


@pytest.mark.slow
@pytest.mark.parametrize("planted", ["tokens", "labels", "weights", "collective"])
def test_a_tensor_left_on_the_host_is_caught(lab, planted):
    submission = lab.freeze(lab.spec, "train.global_batch=6")
    with pytest.raises(probes.LeftOnTheHost):
        in_own_process(probes.step_off_the_host, submission, 0, planted)


def test_with_a_gpu_a_rank_takes_its_own_and_nccl_and_no_adapter(teuken):
    assert in_own_process(probes.join_with_a_pretended_gpu, teuken) == ("cuda:1", (1,), ("nccl",), False)


@pytest.mark.slow
def test_a_job_that_asked_for_gpus_never_trains_on_the_cpu(lab, monkeypatch):
    monkeypatch.setenv("STAFFEL_GPU", "0")
    run = lab.train("site.node.gpus=1", ends="failed")
    assert read_status(run).step == 0
    assert "GPU" in read_status(run).detail


def test_transformer_engine_is_the_default_where_it_is_installed_and_never_silently_missing(teuken, monkeypatch):
    monkeypatch.setattr(config.importlib.util, "find_spec", lambda name: object())
    assert config.choose_kernels(teuken) == "transformer_engine"
    monkeypatch.setattr(config.importlib.util, "find_spec", lambda name: None)
    assert config.choose_kernels(teuken) == "torch"
    teuken.train.precision = "fp8"
    with pytest.raises(InputError, match="needs Transformer Engine"):
        config.choose_kernels(teuken)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp8"])
@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
def test_megatron_accepts_the_transformer_engine_configuration(teuken, precision, activation, engine):
    teuken.train.precision, teuken.model.activation = precision, activation
    teuken.megatron, teuken.parallel.tensor_overlap = {"attention_backend": "flash"}, False
    made = config.transformer_config(teuken, "transformer_engine")
    assert (made.apply_rope_fusion, made.attention_backend.name) == (True, "flash")
    assert made.fp8 == ("hybrid" if precision == "fp8" else None)
    assert made.cross_entropy_loss_fusion == (precision != "fp16")


def test_megatron_accepts_the_engines_grouped_experts_which_no_tensor_rank_splits(teuken, engine):
    teuken.model.experts.count, teuken.parallel.expert, teuken.parallel.tensor = 8, 4, 2
    made = config.transformer_config(teuken, "transformer_engine")
    assert (made.moe_grouped_gemm, made.expert_tensor_parallel_size, made.moe_expert_capacity_factor) == (True, 1, None)
    assert not config.transformer_config(teuken, "torch").moe_grouped_gemm


def test_fp32_takes_the_engine_only_where_it_must(teuken, engine):
    teuken.train.precision = "fp32"
    assert config.choose_kernels(teuken) == "torch"
    teuken.megatron = {"window_size": [7, 0]}
    assert config.choose_kernels(teuken) == "transformer_engine"


@pytest.mark.parametrize(
    ("recipe", "question"),
    [(None, "is_fp8_available"), ("blockwise", "is_fp8_block_scaling_available"), ("mxfp8", "is_mxfp8_available")],
)
def test_fp8_that_the_gpu_lacks_is_refused_with_the_engines_reason(teuken, engine, recipe, question):
    teuken.train.precision, teuken.megatron = "fp8", {"fp8_recipe": recipe}
    getattr(engine, question).return_value = (True, "")
    assert config.choose_kernels(teuken) == "transformer_engine"
    getattr(engine, question).return_value = (False, "Too old a GPU.")
    with pytest.raises(InputError, match="Too old a GPU"):
        config.choose_kernels(teuken)


@pytest.mark.parametrize("field", ["activation_func_clamp_value", "glu_linear_offset"])
def test_a_changed_swiglu_is_not_left_to_the_fused_kernel_that_ignores_the_change(teuken, engine, field):
    assert config.transformer_config(teuken, "transformer_engine").bias_activation_fusion
    teuken.megatron = {field: 1.0}
    if (megatron_core.VERSION, field) == ("0.21.0", "activation_func_clamp_value"):
        with pytest.raises(InputError, match="only supported with MoE"):
            config.transformer_config(teuken, "transformer_engine")
        return
    assert not config.transformer_config(teuken, "transformer_engine").bias_activation_fusion


def test_a_sliding_window_reaches_the_engine_in_a_form_that_context_parallelism_takes(teuken, engine):
    teuken.parallel.context, teuken.megatron = 2, {"window_size": [1023, 0]}
    made = config.transformer_config(teuken, "transformer_engine")
    assert (made.window_size, made.cp_comm_type) == ((1023, 0), "all_gather")
    teuken.megatron["cp_comm_type"] = "a2a"
    assert config.transformer_config(teuken, "transformer_engine").cp_comm_type == "a2a"


def test_each_tokens_weight_reaches_a_loss_kernel_that_ignores_strides(monkeypatch):
    found = []

    class Kernel(torch.autograd.Function):
        forward = staticmethod(lambda _, logits: logits.sum(-1))
        backward = staticmethod(lambda _, slopes: found.append(slopes.as_strided(slopes.shape, (slopes.size(1), 1))))

    def loss(logits, *_):
        return Kernel.apply(logits)

    monkeypatch.setattr(tensor_parallel, "vocab_parallel_cross_entropy", loss)
    monkeypatch.setattr(gpt.parallel_state, "get_tensor_model_parallel_rank", lambda: 0)
    chunk = gpt.GPT.__new__(gpt.GPT)
    vars(chunk).update(config=mock.Mock(cross_entropy_loss_fusion=False), _true_vocab=5, _terms=())
    vars(chunk).update(vocab_parallel_cross_entropy=loss, tp_group=None)
    weights, logits = torch.arange(6.0).view(2, 3), torch.zeros(3, 2, 5, requires_grad=True)
    (chunk.compute_language_model_loss(torch.zeros(2, 3, dtype=torch.int64), logits) * weights).sum().backward()
    assert torch.equal(found[0], weights.t())


@pytest.mark.parametrize(
    ("overrides", "is_refused"),
    [
        ("train.precision=fp32", False),
        ("train.precision=fp32 train.kernels=transformer_engine", True),
        ("megatron.attention_backend=unfused", True),
        ("megatron.window_size=[7,0] megatron.cp_comm_type=p2p", True),
    ],
)
def test_context_parallelism_that_the_engine_lacks_is_refused_before_it_queues(overrides, is_refused):
    def load():
        findings = Findings(dry_run=True)
        spec = load_spec(Path(ROOT / "configs/teuken7b.yaml"), ["parallel.context=2", *overrides.split()], findings)[0]
        validate(spec, findings)
        findings.refuse_if_errors()

    with pytest.raises(InputError, match=r"fused attention|a window") if is_refused else nullcontext():
        load()


def test_the_table_of_fields_names_only_fields_that_megatron_has():
    real = {field.name for field in dataclasses.fields(config.TransformerConfig)}
    listed = [name for names in field_table()["open"].values() for name in names] + [
        *field_table()["choices"],
        *field_table()["set_by"],
    ]
    assert len(listed) == len(set(listed))
    assert set(listed) <= real


@pytest.mark.parametrize(
    ("wish", "has_multicast", "needs_mpi", "overlaps"),
    [(None, True, False, True), (None, False, False, False), (None, True, True, False), (True, False, False, True)],
)
def test_tensor_overlap_is_on_where_the_engine_can_do_it(teuken, engine, wish, has_multicast, needs_mpi, overlaps):
    engine.cpp_extensions.device_supports_multicast.return_value = has_multicast
    engine.cpp_extensions.ubuf_built_with_mpi.return_value = needs_mpi
    teuken.parallel.tensor_overlap = wish
    assert tensor_overlap.is_enabled(teuken) == overlaps
    assert ("UB_SKIPMC" in os.environ) == (overlaps and not has_multicast)


@pytest.mark.parametrize(
    ("recipe", "seq", "overlaps"),
    [("tensorwise", 4160, True), ("blockwise", 4096, False), ("mxfp8", 4096, True), ("mxfp8", 4160, False)],
)
def test_tensor_overlap_is_off_for_fp8_that_the_buffers_cannot_carry(teuken, engine, recipe, seq, overlaps):
    teuken.train.precision, teuken.model.seq, teuken.megatron = "fp8", seq, {"fp8_recipe": recipe}
    assert tensor_overlap.is_enabled(teuken) == overlaps
    if not overlaps:
        teuken.parallel.tensor_overlap = True
        with pytest.raises(InputError, match=recipe):
            tensor_overlap.is_enabled(teuken)


@pytest.mark.parametrize("setting", ["recompute=selective", "recompute=full", "recompute=none", "virtual_pipeline=2"])
def test_submit_refuses_the_same_fields_as_megatron(setting):
    overrides = ["train.kernels=torch", f"parallel.{setting}"]
    spec = load_spec(Path(ROOT / "configs/teuken7b.yaml"), overrides, Findings(dry_run=True))[0]
    samples = {"bool": True, "int": 1, "float": 0.5}
    values = {name: value for kind, value in samples.items() for name in field_table()["open"][kind]}
    # Which release the ranks have is not known at submit.
    del values["activation_func_clamp_value"]
    ours, theirs = set(), set()
    for name, value in values.items():
        spec.megatron = {name: value}
        check_megatron_values(spec, findings := Findings(dry_run=True))
        check_megatron_needs(spec, findings)
        for refused, ask in (
            (ours, findings.refuse_if_errors),
            (theirs, lambda: config.transformer_config(spec, "torch")),
        ):
            try:
                ask()
            except InputError:
                refused.add(name)
    assert ours == theirs > set()


def test_the_engines_adamw_is_kept_and_gets_the_specs_betas_and_epsilon(teuken):
    teuken.optim.betas, teuken.optim.eps = [0.8, 0.9], 1e-6
    engine_optimizer = torch.optim.AdamW([{"params": []}])
    assert adamw.build([{"params": []}], teuken, engine_optimizer) is engine_optimizer
    assert engine_optimizer.param_groups == [{"params": [], "betas": (0.8, 0.9), "eps": 1e-6}]
