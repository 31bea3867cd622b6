"""The plan of LoRA, against the real trainer's tensors and products."""

import pytest
from support import memory_trace, staffel, staffel_json
from support.forking import in_own_process
from support.planning import load_plan_spec

from staffel.models.parameters import total_parameters, trained_parameters
from staffel.plan.checkpoint_cost import checkpoint_space
from staffel.plan.estimate.memory import GIB, stage_memory
from staffel.plan.forecast import plan_if_gpu_known
from staffel.plan.search.ranking import search

SMALL = "model.layers=4 model.hidden=256 model.heads=4 model.query_groups=4 model.ffn=896 model.vocab=4000"


def llama(overrides=""):
    return load_plan_spec(f"init_from.path=null train.global_batch=1 {overrides}", "rtx-4090", "llama8b-4bit-lora")


@pytest.mark.slow
def test_4bit_lora_of_an_8b_llama_peaks_under_8_gb_and_each_method_has_its_smallest_gpu(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    plan = staffel_json("plan", "llama8b-4bit-lora", "--gpu", "l4-24gb,rtx-3080")
    # The first is the model card's, and PEFT counts the second.
    assert (plan["parameters"], plan["trained_parameters"]) == (8_030_261_248, 41_943_040)
    assert plan["memory_gib"][0] * GIB < 8e9
    assert plan["smallest_that_fits"] == "rtx-3080"
    assert [each["smallest_gpu"] for each in plan["methods"]] == ["b200-180gb", "l4-24gb", "rtx-3060", "rtx-3080"]


def test_a_spec_without_a_shape_is_not_planned_without_its_model():
    assert "no directory" in staffel("plan", "smollm2-continued", "init_from=./nowhere", status=2).stderr


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param("", marks=pytest.mark.slow),
        *(
            pytest.param(text, marks=pytest.mark.long)
            for text in (
                "lora.base=8bit lora.dropout=0.05 parallel.recompute=none",
                "lora.base=16bit parallel.recompute=none model.seq=4096",
                "lora.targets=q,v parallel.recompute=selective model.seq=4096 train.chunked_loss=false",
                "lora.rank=64 lora.dropout=0.1 model.seq=8192 model.tied=true parallel.pipeline=2 "
                "job.ranks_per_node=4 train.global_batch=4",
            )
        ),
    ],
)
def test_the_8b_llamas_peak_is_within_3_percent_of_the_real_trainers(overrides, record_property):
    spec = llama(overrides)
    traced = [in_own_process(memory_trace.traced_bytes, spec, stage) / GIB for stage in range(spec.parallel.pipeline)]
    predicted = [stage.gib for stage in stage_memory(spec)]
    record_property("errors", [round(ours / theirs - 1, 4) for ours, theirs in zip(predicted, traced, strict=True)])
    assert predicted == pytest.approx(traced, rel=0.03)


@pytest.mark.slow
def test_a_small_models_peak_is_within_5_percent_of_a_step_with_real_tensors(record_property):
    spec = llama(f"{SMALL} model.seq=128 train.precision=fp32")
    real, (stage,) = in_own_process(memory_trace.real_bytes, spec), stage_memory(spec)
    record_property("error", round(stage.gib * GIB / real - 1, 4))
    assert stage.gib * GIB == pytest.approx(real, rel=0.05)


def test_the_search_offers_no_tensor_parallelism_and_a_checkpoint_holds_only_adapters():
    spec = llama("job.ranks_per_node=4 train.global_batch=8")
    found = [each.spec.parallel for each in search(spec, plan_if_gpu_known(spec).machine)]
    assert ({each.tensor for each in found}, {each.pipeline for each in found}) == ({1}, {1, 2, 4})
    assert trained_parameters(spec) < total_parameters(spec) / 100
    assert checkpoint_space(spec).checkpoint_gb == pytest.approx(14 * 41_943_040 / 1e9)
