"""Compares a resumed run from tests/compatibility's archives with what it recorded before."""

import pytest

from support import series

TOKENS = "data.root=tokens"


def assert_repeats(run, after_step, recorded, tolerance=1e-5):
    repeated = [line["step"] for line in run.metrics.read() if line["attempt"] == 2]
    assert repeated == list(range(after_step + 1, len(recorded["loss"]) + 1))
    for field, values in recorded.items():
        assert series(run, field) == pytest.approx(values, abs=tolerance, rel=0)


def recorded_metrics(run):
    return {field: series(run, field) for field in ("loss", "grad_norm", "lr", "validation_loss")}
