import json

import pytest
from click.testing import CliRunner
from support import memory_trace, probes
from support.forking import in_own_process
from support.planning import load_plan_spec

from staffel.cli.setup.plan import plan as plan_command
from staffel.models.parameters import stage_parameters, total_parameters
from staffel.models.pipeline_stages import stage_dense_layers, stage_layers
from staffel.plan.checkpoint_cost import checkpoint_space
from staffel.plan.estimate.activations import estimate_activations
from staffel.plan.estimate.layer_time import estimate_micro_batch
from staffel.plan.estimate.memory import GIB, peak_gib, stage_memory
from staffel.plan.forecast import plan_if_gpu_known
from staffel.plan.plan_report import finetuning_methods
from staffel.plan.search import ranking
from staffel.plan.search.layouts import layout_overrides

# Fewer replicas and micro-batches leave a rank's activations as they are.
TRACED = "train.kernels=torch job.nodes=16 train.global_batch=256"
# Four layers and a small vocabulary, so that an error in one layer's bytes shows.
SHORT = (
    "train.kernels=torch model.layers=4 model.vocab=1000 model.experts.count=16 parallel.pipeline=1 "
    "parallel.virtual_pipeline=1 job.nodes=4 train.global_batch=64 train.micro_batch=4"
)
SHORT_LAYOUTS = {
    "recomputed": "parallel.recompute=full",
    "shared-and-dense-tp2-pp2": "model.experts.shared_ffn=1536 model.experts.dense_layers=1 parallel.tensor=2 "
    "parallel.pipeline=2",
    "wide-experts": "model.experts.count=8 model.experts.top_k=2 model.experts.ffn=7168 parallel.expert=8",
    "context-without-expert-parallelism": "parallel.expert=1 parallel.context=2",
}
ONE_STAGE = "parallel.pipeline=1 parallel.virtual_pipeline=1"


def spec_of(overrides=""):
    return load_plan_spec(f"site=jupiter-booster {overrides}", target="qwen3-30b-a3b")


def plan_of(overrides=""):
    return plan_if_gpu_known(spec_of(overrides))


def transformers_parameters():
    import torch
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    # The other sizes of Qwen3-30B-A3B are this class's defaults.
    with torch.device("meta"):
        return Qwen3MoeForCausalLM(Qwen3MoeConfig(num_hidden_layers=48, head_dim=128)).num_parameters()


@pytest.mark.slow
def test_the_30b_a3b_builds_with_transformers_parameter_count():
    spec = spec_of()
    firsts = range(0, spec.ranks, spec.ranks // spec.parallel.pipeline)
    built = [sum(in_own_process(probes.parameters_of_rank, spec, rank).values()) for rank in firsts]
    assert built == stage_parameters(spec)
    on_other_expert_ranks, padding = 48 * 96 * 3 * 2048 * 768, 2 * 128 * 2048
    whole = sum(built) + on_other_expert_ranks
    assert whole == total_parameters(spec) == in_own_process(transformers_parameters) + padding


def assert_traced_like_planned(spec, stages, record_property):
    traced = [in_own_process(memory_trace.traced_bytes, spec, stage) / GIB for stage in stages]
    predicted = [stage_memory(spec)[stage].gib for stage in stages]
    record_property("errors", [round(ours / theirs - 1, 4) for ours, theirs in zip(predicted, traced, strict=True)])
    assert predicted == pytest.approx(traced, rel=0.05)


@pytest.mark.long
@pytest.mark.parametrize("stages", [[3], [0, 1, 2]], ids=str)
def test_the_30b_a3bs_traced_memory_is_within_5_percent_of_the_plans(stages, record_property):
    assert_traced_like_planned(spec_of(TRACED), stages, record_property)


@pytest.mark.long
@pytest.mark.parametrize("name", SHORT_LAYOUTS)
def test_so_is_that_of_other_shapes_and_layouts(name, record_property):
    spec = spec_of(f"{SHORT} {SHORT_LAYOUTS[name]}")
    assert_traced_like_planned(spec, range(spec.parallel.pipeline), record_property)


@pytest.mark.slow
def test_the_command_gives_the_active_parameters_and_the_ranges():
    arguments = ["qwen3-30b-a3b", "site=jupiter-booster"]
    found = json.loads(CliRunner().invoke(plan_command, [*arguments, "--json"]).stdout)
    assert found["fits"]
    assert found["active_parameters"] == found["parameters"] - 48 * 120 * 3 * 2048 * 768
    for name in ("step_seconds", "days", "gpu_hours"):
        low, high = found[f"{name}_range"]
        assert 0.7 * found[name] < low < found[name] < high < 1.4 * found[name]
    text = CliRunner().invoke(plan_command, arguments).stdout
    assert "3.35B parameters are active" in text
    assert "likely {:.2f} to {:.2f} s".format(*found["step_seconds_range"]) in text


def test_the_experts_state_is_divided_among_the_ranks_that_hold_the_same_experts():
    spec = spec_of(f"{ONE_STAGE} parallel.tensor=2")
    (stage,), routed = stage_memory(spec), 48 * 128 * 3 * 2048 * 768
    # Only the norms and the routers are on both tensor ranks.
    assert stage.optimizer * spec.ranks == pytest.approx(12 * total_parameters(spec), rel=1e-3)
    assert stage.weights == pytest.approx(2 * (routed / 4 + (total_parameters(spec) - routed) / 2), rel=1e-3)
    space = checkpoint_space(spec)
    assert space.checkpoint_gb == pytest.approx(14 * 30.53, rel=1e-3)
    assert space.save_host_gib == pytest.approx(4 * (4 + space.checkpoint_gb * 1e9 / 256 / GIB), rel=1e-3)


def test_an_all_to_all_across_nodes_waits_for_the_network_and_widens_the_range():
    inside, across = plan_of(), plan_of("parallel.expert=8")
    # Half of the 8,192 x 8 rows leave the node, four times in a layer, at no more than 25 GB/s.
    least = 4 * 8192 * 8 * 2048 * 2 / 2 / 25e9
    waits = [estimate_micro_batch(plan.spec, plan.machine).layer.waits for plan in (inside, across)]
    assert 5 * waits[0] < least < waits[1] < 1.5 * least
    assert across.step_seconds_range[0] / across.step.seconds < 0.7 * inside.step_seconds_range[0] / inside.step.seconds


def test_the_same_arithmetic_takes_longer_in_more_experts():
    few, many = (plan_of(f"model.experts.count={count}") for count in (16, 512))
    assert many.step.compute > 1.1 * few.step.compute


def test_heavy_dense_layers_shorten_the_first_stage():
    layout = "parallel.virtual_pipeline=1 model.vocab=1000 model.experts.dense_layers=3"
    # The dense MLP of 6,144 channels computes as much as eight experts.
    equal, heavy = spec_of(layout), spec_of(f"{layout} model.ffn=32768")
    assert (stage_layers(equal), stage_layers(heavy)) == ([12, 12, 12, 12], [7, 14, 14, 13])
    assert peak_gib(heavy, estimate_activations(heavy)) == max(stage.gib for stage in stage_memory(heavy))
    assert stage_dense_layers(spec_of("model.experts.dense_layers=9 parallel.split=even")) == [3, 2, 2, 2]


@pytest.mark.slow
def test_the_search_varies_the_expert_ranks_within_a_node_and_its_layouts_can_be_pasted():
    size = "job.nodes=8 train.global_batch=64"
    plan = plan_of(size)
    found = ranking.search(plan.spec, plan.machine)
    assert {layout.spec.parallel.expert for layout in found} - {1} == {2, 4}
    for layout in (found[0], found[-1]):
        pasted = plan_of(" ".join([size, *layout_overrides(layout.spec)]))
        assert (pasted.fits, pasted.step.seconds) == (True, layout.step_seconds)


@pytest.mark.slow
def test_expert_groups_span_nodes_only_where_nothing_else_fits():
    plan = plan_of(f"{ONE_STAGE} model.layers=2 model.experts.ffn=65536 job.nodes=8 train.global_batch=64")
    sizes = {layout.spec.parallel.expert for layout in ranking.search(plan.spec, plan.machine)}
    assert min(sizes) > 4
    assert ranking.fewest_gpus_that_fit(plan.spec).fits


def test_muon_keeps_less_state_and_takes_longer_to_update():
    adamw, muon = plan_of(), plan_of("optim.name=muon")
    assert muon.stages[1].optimizer == pytest.approx(adamw.stages[1].optimizer * 8 / 12, rel=0.01)
    # Five iterations on each expert's three matrices, at no more than the peak.
    flops = 48 * 128 * 3 * 5 * 2 * 768**2 * (2 * 2048 + 768)
    assert flops / 256 / 989e12 < muon.step.seconds - adamw.step.seconds < 0.05 * adamw.step.seconds


def test_lora_is_not_offered_for_experts():
    spec = spec_of()
    spec.init_from.path = "Qwen/Qwen3-30B-A3B"
    assert [method.name for method in finetuning_methods(spec)] == ["full"]
