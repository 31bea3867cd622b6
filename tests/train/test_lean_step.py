"""What a step must not spend: traffic, waits for the GPU, and waits for the file system."""

import dataclasses

import pytest
import torch
from benchmarks.step_trace import traces
from support import probes
from support.forking import in_own_process
from support.lab import layout
from support.planning import load_plan_spec

from staffel.train.kernels import chunked_loss
from staffel.train.model import config

pytestmark = pytest.mark.slow


def test_a_step_costs_no_more_than_stocks_and_the_tied_embedding_moves_only_a_slice(lab):
    spec = load_plan_spec("model.layers=2 parallel.split=even train.global_batch=256")
    ours, stock = traces(lab, spec, rank=0)
    assert ours["collective bytes"] < stock["collective bytes"]
    assert ours["of the tied embedding"] == stock["of the tied embedding"] / 128 > 0
    assert ours["host waits"] == 3 < stock["host waits"]
    assert ours["shared-file operations"] == 0


def test_a_later_stage_gathers_its_weights_before_it_waits_for_activations(lab):
    submission = lab.freeze(lab.spec, f"run_dir={lab.new_run_dir()}", *layout(4, pipeline=2))
    names = in_own_process(probes.collectives_of_a_later_step, submission, 3)
    gathers = [place for place, name in enumerate(names) if "allgather" in name]
    assert len(gathers) == 2
    assert max(gathers) < names.index("recv_")


def test_the_compiled_loss_takes_a_chunk_whole_and_the_eager_one_in_blocks():
    graphs, logits = [], torch.randn(8, 1 << 16)

    def note(graph, _inputs):
        graphs.append([node.target for node in graph.graph.nodes])
        return graph

    log_sum_exp = chunked_loss._log_sum_exp.__wrapped__
    for found in (torch.compile(log_sum_exp, backend=note, fullgraph=True)(logits), log_sum_exp(logits)):
        torch.testing.assert_close(found, logits.logsumexp(1))
    assert (graphs[0].count("amax"), len(chunked_loss._blocks(logits))) == (1, 4)


def test_each_ranks_slice_of_a_bucket_is_aligned_and_large_on_96_and_on_1024_replicas():
    for replicas in (96, 1024):
        spec = load_plan_spec(f"site=jupiter-booster job.nodes={replicas} train.global_batch={2 * replicas}")
        slices = in_own_process(probes.bucket_slices, spec)
        assert all(size % 8 == 0 for size in slices)
        # The last two hold what is left of the layers, and the embedding.
        assert min(slices[:-2]) >= 1_000_000
    assert not config.pads_for_nccl(dataclasses.replace(spec, site=load_plan_spec(target="tiny").site))
