"""What can be known about the GPU path without a GPU."""

import dataclasses
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
from support import ROOT, probes
from support.forking import in_own_process
from support.lab import layout

from staffel.errors import InputError
from staffel.plan.parameters import parameters
from staffel.report.status import status_of
from staffel.spec.findings import Findings
from staffel.spec.load import load_spec
from staffel.spec.megatron_fields import table
from staffel.train import config, tensor_overlap


@pytest.fixture
def teuken():
    return load_spec(Path(ROOT / "configs/teuken7b.yaml"), [], Findings(dry_run=True))[0]


def test_the_full_teuken_builds_on_512_ranks_with_its_published_size(teuken):
    assert teuken.ranks == 512
    first, last = (in_own_process(probes.parameters_of_rank, teuken, rank) for rank in (0, 511))
    total = sum(teuken.parallel.tensor * stage["sharded"] + stage["replicated"] for stage in (first, last))
    assert total == 7_453_544_448 == parameters(teuken.model)
    assert last["tied copy"] == 250_880 * 4096 // 2


@pytest.mark.parametrize(
    ("overrides", "rank"),
    [
        (layout(1), 0),
        (("train.precision=bf16", "model.dropout=0.1", *layout(8, tensor=2, context=2, recompute="full")), 3),
        (("train.precision=fp16", "model.tied=false", *layout(2, tensor=2, sequence=False, recompute="selective")), 1),
        (("train.precision=bf16", *layout(8, tensor=2, pipeline=2)), 0),
        (("train.precision=bf16", *layout(8, tensor=2, pipeline=2, virtual_pipeline=2)), 7),
    ],
    ids=["one-rank", "bf16-tp-cp-dp", "fp16-tp", "first-stage", "last-stage-interleaved"],
)
def test_a_whole_step_leaves_no_tensor_on_the_host(lab, overrides, rank):
    submission = lab.freeze(lab.spec, *overrides, "train.micro_batch=2", "train.global_batch=8", "validation.batches=1")
    assert in_own_process(probes.step_off_the_host, submission, rank) > 1000


@pytest.mark.parametrize("planted", ["tokens", "labels", "weights", "collective"])
def test_a_tensor_left_on_the_host_is_caught(lab, planted):
    submission = lab.freeze(lab.spec, "train.global_batch=6")
    with pytest.raises(probes.LeftOnTheHost):
        in_own_process(probes.step_off_the_host, submission, 0, planted)


def test_with_a_gpu_a_rank_takes_its_own_and_nccl_and_no_adapter(teuken):
    assert in_own_process(probes.join_with_a_pretended_gpu, teuken) == ("cuda:1", (1,), ("nccl",), False)


def test_a_job_that_asked_for_gpus_never_trains_on_the_cpu(lab, monkeypatch):
    monkeypatch.setenv("STAFFEL_GPU", "0")
    run = lab.train("site.node.gpus=1", ends="failed")
    assert status_of(run).step == 0
    assert "GPU" in status_of(run).detail


def test_transformer_engine_is_the_default_where_it_is_installed_and_never_silently_missing(teuken, monkeypatch):
    monkeypatch.setattr(config.importlib.util, "find_spec", lambda name: object())
    assert config.choose_kernels(teuken) == "transformer_engine"
    assert config.choose_kernels(teuken, inherited="torch") == "torch"
    monkeypatch.setattr(config.importlib.util, "find_spec", lambda name: None)
    assert config.choose_kernels(teuken) == "torch"
    teuken.train.precision = "fp8"
    with pytest.raises(InputError, match="needs Transformer Engine"):
        config.choose_kernels(teuken)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp8"])
@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
def test_megatron_accepts_the_transformer_engine_configuration(teuken, precision, activation, monkeypatch):
    # The configuration asks only whether the fused RoPE could be imported.
    monkeypatch.setattr("megatron.core.models.common.embeddings.rope_utils.fused_apply_rotary_pos_emb", object())
    teuken.train.precision, teuken.model.activation = precision, activation
    teuken.megatron, teuken.parallel.tensor_overlap = {"attention_backend": "flash"}, False
    made = config.transformer_config(teuken, "transformer_engine")
    assert (made.apply_rope_fusion, made.attention_backend.name) == (True, "flash")
    assert made.fp8 == ("hybrid" if precision == "fp8" else None)
    assert made.cross_entropy_loss_fusion == (precision != "fp16")


def test_the_table_of_fields_names_only_fields_that_megatron_has():
    real = {field.name for field in dataclasses.fields(config.TransformerConfig)}
    listed = [name for names in table()["open"].values() for name in names] + [*table()["choices"], *table()["set_by"]]
    assert len(listed) == len(set(listed))
    assert set(listed) <= real


@pytest.mark.parametrize(
    ("wish", "has_multicast", "needs_mpi", "overlaps"),
    [(None, True, False, True), (None, False, False, False), (None, True, True, False), (True, False, False, True)],
)
def test_tensor_overlap_is_on_where_the_engine_can_do_it(teuken, monkeypatch, wish, has_multicast, needs_mpi, overlaps):
    """Transformer Engine is a stand-in here."""
    engine = mock.Mock()
    extensions = engine.pytorch.cpp_extensions
    extensions.device_supports_multicast.return_value, extensions.ubuf_built_with_mpi.return_value = (
        has_multicast,
        needs_mpi,
    )
    modules = {"transformer_engine": engine, "transformer_engine.pytorch.module": engine.pytorch.module}
    modules |= {"transformer_engine.pytorch.cpp_extensions": extensions}
    monkeypatch.setattr(os, "environ", {})
    teuken.parallel.tensor_overlap = wish
    with mock.patch.dict(sys.modules, modules):
        assert tensor_overlap.is_wanted(teuken) == overlaps
    assert ("UB_SKIPMC" in os.environ) == (overlaps and not has_multicast)
