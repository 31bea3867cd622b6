import math
import shutil
import subprocess
from functools import partial

import pytest
from support import rank_faults, series
from support.lab import layout

from staffel.train.telemetry import meters

UUID = "0b1c2d3e-0000-1111-2222-333344445555"
# Stands in for the driver's library: the declarations and the error codes are nvml.h's.
NVML = f"""
#include <string.h>
static int is_up, calls;
static void *const GPU = (void *) 0x7f0012345678;
int nvmlInit_v2(void) {{ is_up = 1; return 0; }}
int nvmlDeviceGetHandleByUUID(const char *uuid, void **device) {{
  if (!is_up) return 1;
  if (strcmp(uuid, "GPU-{UUID}")) return 6;
  *device = GPU;
  return 0;
}}
int nvmlDeviceGetTotalEnergyConsumption(void *device, unsigned long long *energy) {{
  if (device != GPU) return 2;
  if (++calls > 2) return 15;
  *energy = 9000000000000ULL + 1500 * calls;
  return 0;
}}
"""
PARTS = ("data", "forward", "backward", "gradients", "optimizer")


def test_energy_is_read_by_uuid_from_a_stand_in_for_nvml(tmp_path, monkeypatch, cannot_run):
    compiler = shutil.which("cc") or cannot_run("needs a C compiler: apt-get install gcc")
    subprocess.run([compiler, "-shared", "-fPIC", "-xc", "-", "-o", "nvml.so"], input=NVML, text=True, check=True)
    monkeypatch.setattr(meters, "_NVML_LIBRARY", str(tmp_path / "nvml.so"))
    counter = meters.nvml_energy_counter(UUID)
    assert [counter(), counter()] == [9_000_000_001.5, 9_000_000_003]
    assert math.isnan(counter())
    with pytest.raises(OSError, match="error 6"):
        meters.nvml_energy_counter("another")


@pytest.mark.slow
def test_a_delay_shows_in_the_part_of_the_step_where_it_was(lab):
    run = lab.train(*layout(1), "train.steps=3", rank_fault=partial(rank_faults.slow_parts, 0.2, 0.3, 0.4))
    line = run.metrics.read()[-1]
    # There are two forward passes.
    for part, planted in zip(PARTS, (0.2, 0.6, 0, 0, 0.4), strict=True):
        assert line[f"{part}_seconds"] >= planted, part
    assert sum(line[f"{part}_seconds"] for part in PARTS) == pytest.approx(line["step_seconds"], abs=0.05)
    assert line["tokens_per_second"] == pytest.approx(24 * 32 / line["step_seconds"], rel=1e-3)
    assert 0.1 < line["peak_memory_gib"] < 4
    assert (line["mfu"], line["energy_joules"]) == (None, None)


@pytest.mark.slow
def test_energy_is_the_ranks_sum_and_memory_their_most_and_a_broken_meter_only_leaves_a_gap(lab):
    submission = lab.freeze(lab.spec, f"run_dir={lab.new_run_dir()}", *layout(2))
    submission.write("gpu", {"name": "slow", "tflops": 0.001})
    run = lab.supervise(submission, rank_fault=partial(rank_faults.pretend_meters, 4))
    assert series(run, "energy_joules") == [3, 3, 3, None, None, 3, 3, 3, 3, 3]
    assert set(series(run, "peak_memory_gib")) == {2}
    # Four layers' matrices and causal attention, and the padded output layer.
    flops = 6 * 24 * 32 * (4 * (48 * (96 + 48 + 160 + 80) + 32 * 48) + 256 * 48)
    assert series(run, "mfu") == pytest.approx([flops / 2e9 / each for each in series(run, "step_seconds")], rel=0.02)
    # Step 5 is followed by a validation and a save.
    assert series(run, "between_seconds")[5] > 3 * min(series(run, "between_seconds")[2:5])


def test_the_gpus_rated_speed_is_frozen_with_the_run(lab):
    gpus = ("site.node.gpus=1", "site.node.gpu_model=a100-40gb", "train.precision=bf16")
    assert lab.freeze(lab.spec, f"run_dir={lab.new_run_dir()}", *gpus).read("gpu")["tflops"] == 312
