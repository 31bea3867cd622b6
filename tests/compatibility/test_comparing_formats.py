"""Runs of earlier formats can be compared."""

import json
import statistics

import pytest
from support.synthetic_run import command


@pytest.mark.parametrize("archive", ["format-1.tar.xz", "format-2.tar.xz"])
def test_a_stored_run_is_ranked_by_the_losses_that_it_recorded(unpack, archive):
    run = unpack(archive, "old")
    output = command("compare", run.path, "--json")
    (found,) = json.loads(output[output.index("{") :])["runs"]
    losses = run.metrics.read()[-1]["validation_losses"]
    assert found["validation_losses"] == losses
    assert found["validation_loss"] == pytest.approx(statistics.fmean(losses.values()))
