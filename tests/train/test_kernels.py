"""The speed-ups change no result, and keep what they promise."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from benchmarks import loss_memory
from support import largest_gap, probes, series
from support.forking import in_own_process
from support.lab import layout
from support.planning import load_plan_spec
from torch.nn import functional

from staffel.models.pipeline_stages import stage_layers
from staffel.train.kernels import accumulation, compiling
from staffel.train.kernels.fusions import RmsNorm, Rope, SwiGlu

ANGLES = torch.rand(5, 1, 1, 4) * 6


def turned(heads):
    """As complex numbers."""
    numbers = torch.complex(*heads.chunk(2, -1)) * torch.polar(torch.ones_like(ANGLES), ANGLES)
    return torch.cat([numbers.real, numbers.imag], -1)


KERNELS = {
    "swiglu": (SwiGlu.apply, lambda both: functional.silu(both[..., :4]) * both[..., 4:]),
    "rope": (lambda heads: Rope.apply(heads, ANGLES.cos().to(heads.dtype), ANGLES.sin().to(heads.dtype)), turned),
    "norm": (
        lambda x, weight: RmsNorm.apply(x, weight, 0.1),
        lambda x, weight: functional.rms_norm(x, [8], weight, 0.1),
    ),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("name", KERNELS)
def test_a_fused_kernel_has_torchs_values_and_gradients(name, dtype, tolerance):
    torch.manual_seed(0)
    inputs = [torch.randn(5, 2, 3, 8).to(dtype), torch.randn(8).to(dtype)][: 1 + (name == "norm")]
    found = []
    for kernel, kind in zip(KERNELS[name], (dtype, torch.float32), strict=True):
        leaves = [each.to(kind).detach().requires_grad_() for each in inputs]
        output = kernel(*leaves)
        found.append(
            [output, *torch.autograd.grad(output, leaves, torch.arange(output.numel()).cos().view_as(output).to(kind))]
        )
    assert {each.dtype for each in found[0]} == {dtype}
    torch.testing.assert_close(*found, atol=tolerance, rtol=tolerance, check_dtype=False)


def test_a_narrow_product_is_added_to_the_wide_sum_tile_by_tile(monkeypatch):
    monkeypatch.setattr(accumulation, "_TILE_NUMBERS", 8)
    inputs, gradients, total = torch.randint(4, (6, 4)), torch.randint(4, (6, 5)), torch.full((5, 4), 2.0**-12)
    accumulation.add_product(inputs.bfloat16(), gradients.bfloat16(), total)
    assert torch.equal(total, gradients.t() @ inputs + 2.0**-12)


def compile_in_another_thread(fails_at_the_start):
    def broken(*_):
        raise OSError("no compiler")

    real, add_one = torch.compile, lambda values: values + 1
    torch.compile = partial(real, backend=broken if fails_at_the_start else "eager")
    reason = compiling.enable(torch.device("cpu"))
    torch.compile = partial(real, backend=broken)
    # megatron's own functions are wrapped as it is imported.
    function = torch.compile(add_one) if fails_at_the_start else compiling.fused(add_one)
    return bool(reason), ThreadPoolExecutor(1).submit(function, torch.zeros(1)).result().item()


@pytest.mark.long
@pytest.mark.parametrize("fails_at_the_start", [True, False])
def test_a_failing_compiler_spares_the_thread_in_which_a_gpu_runs_backward_passes(fails_at_the_start):
    assert in_own_process(compile_in_another_thread, fails_at_the_start) == (fails_at_the_start, 1)


WHOLE = ("train.chunked_loss=false",)
STOCK = (*WHOLE, "megatron.gradient_accumulation_fusion=false", "megatron.no_rope_freq=[0,0,0,0]")


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param((*WHOLE, *layout(1)), id="whole-logits"),
        pytest.param((*STOCK, *layout(4, tensor=2, pipeline=2)), id="stock-tp-pp"),
        pytest.param((STOCK[1], *layout(1)), id="chunked-without-accumulation"),
        pytest.param(("train.compile=true", *layout(1)), id="compiled", marks=pytest.mark.long),
    ],
)
def test_the_losses_are_the_same_with_and_without_each_speed_up(lab, overrides):
    run, reference = lab.train(*overrides), lab.reference()
    assert "does not work" not in run.rank_log(1, 0).read_text()
    for field in ("loss", "grad_norm", "validation_loss"):
        assert largest_gap(series(run, field), series(reference, field)) < 1e-5


@pytest.mark.slow
def test_the_chunked_loss_makes_no_more_products_and_no_micro_batch_makes_the_host_wait(lab):
    def counted(*overrides):
        submission = lab.freeze(lab.spec, f"run_dir={lab.new_run_dir()}", *layout(8, tensor=2, pipeline=2), *overrides)
        return in_own_process(probes.work_of_a_step, submission, 7)

    chunked, whole, longer = counted(), counted(*WHOLE), counted("train.global_batch=48")
    assert chunked["flops"] == whole["flops"] == longer["flops"] / 2 > 0
    assert chunked["waits"] == longer["waits"] > 0


@pytest.mark.slow
def test_the_loss_at_full_size_takes_at_most_a_quarter_of_megatrons_memory():
    ours, theirs = loss_memory.peaks_gib()
    assert theirs == pytest.approx(6 * 4096 * 250_880 / 2**30, rel=0.01)
    assert ours <= theirs / 4


@pytest.mark.parametrize(
    ("overrides", "split"),
    [
        ("", [18, 14]),
        ("parallel.pipeline=4 parallel.virtual_pipeline=2", [8, 10, 10, 4]),
        ("model.vocab=256 model.layers=33", [17, 16]),
        ("model.layers=2", [1, 1]),
    ],
)
def test_a_balanced_split_makes_up_for_the_output_layer(overrides, split):
    assert stage_layers(load_plan_spec(overrides)) == split
