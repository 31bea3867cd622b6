import pytest
from support import largest_gap, series
from support.lab import layout

slow = pytest.mark.slow
long = pytest.mark.long
LAYOUTS = {
    "dp2": pytest.param(layout(2), marks=slow),
    "dp3": pytest.param(layout(3), marks=long),
    "dp2-no-overlap": pytest.param(layout(2, overlap=False), marks=slow),
    "one-micro-batch": pytest.param(("train.micro_batch=24",), marks=slow),
    "tp2": pytest.param(layout(2, tensor=2, sequence=False), marks=slow),
    "tp2-sequence": layout(2, tensor=2),
    "pp2": pytest.param(layout(2, pipeline=2), marks=slow),
    "pp2-dp2-one-bucket": pytest.param(layout(4, pipeline=2, bucket_parameters="1e8"), marks=slow),
    "pp4": pytest.param(layout(4, pipeline=4), marks=long),
    "pp2-uneven": pytest.param(layout(2, pipeline=2, split="[3,1]"), marks=slow),
    "pp2-interleaved": layout(2, pipeline=2, virtual_pipeline=2),
    "pp2-interleaved-no-overlap": pytest.param(layout(2, pipeline=2, virtual_pipeline=2, overlap=False), marks=long),
    "pp2-interleaved-dp2": pytest.param(layout(4, pipeline=2, virtual_pipeline=2), marks=slow),
    "cp2": pytest.param(layout(2, context=2), marks=slow),
    "cp4": pytest.param(layout(4, context=4), marks=long),
    "selective": pytest.param(layout(recompute="selective"), marks=long),
    "full": pytest.param(layout(recompute="full"), marks=long),
    "tp2-pp2-dp2": pytest.param(layout(8, tensor=2, pipeline=2, recompute="selective"), marks=slow),
    "tp2-pp2-cp2": pytest.param(layout(8, tensor=2, pipeline=2, context=2, recompute="full"), marks=long),
}


def assert_follows(run, reference, tolerance=1e-5):
    assert len(series(reference)) == 10
    for field in ("loss", "validation_loss"):
        assert series(run, field) == pytest.approx(series(reference, field), abs=tolerance, rel=0)
    assert series(run, "grad_norm") == pytest.approx(series(reference, "grad_norm"), rel=10 * tolerance)


@pytest.mark.parametrize("overrides", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_follows_one_rank(lab, overrides, record_property):
    run, reference = lab.train(*overrides), lab.reference()
    record_property("largest_gap", largest_gap(series(run), series(reference)))
    assert_follows(run, reference)


def test_the_reference_learns_and_is_clipped_in_some_steps_only(lab):
    losses, norms = series(lab.reference()), series(lab.reference(), "grad_norm")
    assert losses[-1] < losses[0] - 1
    assert min(norms) < 1.5 < max(norms)


@slow
@pytest.mark.parametrize(
    "model",
    [
        ("model.tied=false", "model.activation=gelu", "model.head_dim=16", "model.vocab=300"),
        pytest.param(("megatron.qk_layernorm=true", "megatron.add_bias_linear=true"), marks=long),
    ],
    ids=["untied-gelu", "qk-norm-biases"],
)
def test_other_architectures_do_not_depend_on_the_layout(lab, model):
    assert_follows(lab.train(*model, *layout(4, tensor=2, pipeline=2)), lab.reference(*model))


@slow
def test_an_uneven_interleaved_pipeline_follows_one_rank(lab):
    run = lab.train("model.layers=6", *layout(2, pipeline=2, virtual_pipeline=2, split="[4,2]"))
    assert_follows(run, lab.reference("model.layers=6"))


@slow
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.02), pytest.param("fp16", 0.005, marks=long)])
def test_half_precision_stays_near_fp32(lab, precision, tolerance):
    run = lab.train(f"train.precision={precision}", *layout(4, tensor=2, pipeline=2))
    assert series(run) == pytest.approx(series(lab.reference()), abs=tolerance)
    assert series(run) != pytest.approx(series(lab.reference()), abs=1e-6)


@slow
@pytest.mark.parametrize("recompute", [pytest.param("selective", marks=long), "full"])
def test_recomputation_draws_the_same_dropout_masks_again(lab, recompute):
    dropout = ("model.dropout=0.1", *layout(2, tensor=2))
    assert_follows(lab.train(*dropout, f"parallel.recompute={recompute}"), lab.reference(*dropout))
    assert abs(series(lab.reference(*dropout))[0] - series(lab.reference())[0]) > 1e-3


def test_another_seed_gives_another_run(lab):
    assert abs(series(lab.train("train.seed=7", "train.steps=1"))[0] - series(lab.reference())[0]) > 1e-3
