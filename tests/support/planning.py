"""Loads specs and plans for the tests of `staffel plan`."""

import copy
import functools

from staffel.plan.forecast import plan_if_gpu_known
from staffel.workloads.megatron.plan_spec import load_for_plan, named_gpu


def load_plan_spec(overrides="", gpu=None, target="teuken7b"):
    """Return a spec from the real loader and validation. Each is loaded once, and then copied."""
    return copy.deepcopy(_loaded(overrides, gpu, target))


def load_plan(overrides="", gpu=None):
    return plan_if_gpu_known(load_plan_spec(overrides, gpu))


@functools.cache
def _loaded(overrides, gpu, target):
    return load_for_plan(target, overrides.split(), gpu and named_gpu(gpu))[0]
