import pytest
from support.planning import load_plan, load_plan_spec

from staffel.plan.estimate.hardware import catalogue, find_gpu
from staffel.plan.forecast import plan_if_gpu_known
from staffel.spec.findings import Findings
from staffel.spec.loading.layers import BUNDLED_SITES_DIR, yaml_names
from staffel.spec.loading.load import load_site
from staffel.workloads.megatron.plan_spec import load_for_plan


def test_each_gpu_is_found_by_its_own_name():
    assert [find_gpu(name.upper()).name for name in catalogue()] == list(catalogue())


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("a100", "a100-40gb"),
        ("a100_80gb", "a100-80gb"),
        ("a100-80", "a100-80gb"),
        ("NVIDIA A100-SXM4-80GB", "a100-80gb"),
        ("nvidia_a100-sxm-64gb", "a100-64gb"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie-80gb"),
        ("nvidia_h100_80gb_hbm3", "h100-80gb"),
        ("NVIDIA GH200 120GB", "gh200-96gb"),
        ("Tesla V100-SXM2-32GB", "v100-32gb"),
        ("NVIDIA GeForce RTX 4060 Ti", "rtx-4060-ti"),
        ("rtx4090", "rtx-4090"),
        ("a6000", "rtx-a6000"),
        ("a40", "a40-48gb"),
        ("NVIDIA A10G", "a10g-24gb"),
        ("Tesla T4", "t4-16gb"),
        ("mi250x", "mi250x-64gb"),
        *((text, None) for text in (None, "", "gpu", "a10", "h100-nvl", "a100_1g.5gb", "a100-20gb", "rtx-3090-ti")),
    ],
)
def test_slurms_and_nvidias_spellings_are_understood_and_nothing_is_guessed(text, name):
    assert find_gpu(text) == catalogue().get(name)


def test_every_bundled_sites_gpu_is_known():
    models = {
        load_site(name, [], Findings(dry_run=True)).site.node.gpu_model for name in yaml_names(BUNDLED_SITES_DIR)
    } - {None}
    assert len(models) >= 5
    assert {find_gpu(model).name for model in models} == {model.lower() for model in models}


def test_there_is_no_plan_without_a_known_gpu_that_has_the_precision():
    assert plan_if_gpu_known(load_plan_spec(target="tiny")) is None
    assert load_plan("site.node.gpu_model=z9000") is None
    assert load_plan("site.node.gpu_model=v100") is None
    assert load_plan("site.node.gpu_model=v100 train.precision=fp16").gpu_hours > load_plan().gpu_hours


@pytest.mark.slow
def test_what_a_site_says_holds_only_for_its_own_gpu(tmp_path):
    (settings := tmp_path / ".config/staffel/config.yaml").parent.mkdir(parents=True)
    settings.write_text("juwels-booster: {site: {speed: 0.5, usd_per_gpu_hour: 9, network: {gigabits: 32}}}")
    own, other = (
        plan_if_gpu_known(load_for_plan("teuken7b", [], find_gpu(name))[0]) for name in ("a100-40gb", "h100-80gb")
    )
    assert (own.spec.site.speed, own.usd_per_gpu_hour, own.machine.network_gb_s) == (0.5, 9, 1)
    assert (other.spec.site.speed, other.usd_per_gpu_hour, other.machine.network_gb_s) == (1, 5, 50)
    assert (
        plan_if_gpu_known(
            load_for_plan("teuken7b", ["site.network.gigabits=32"], find_gpu("h100"))[0]
        ).machine.network_gb_s
        == 1
    )
