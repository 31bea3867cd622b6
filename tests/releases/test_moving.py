"""A run moves between the pinned releases and those of this Python. `tests/releases/run` names the other."""

import pytest
from support import events, series, staffel
from support.lab import layout

pytestmark = pytest.mark.long


@pytest.mark.parametrize(("step", "ranks"), [(3, layout(2)), (6, layout(2, tensor=2))])
def test_the_pinned_releases_resume_what_these_saved(lab, step, ranks, request):
    """tests/compatibility has the other direction."""
    pinned = request.config.getoption("--pinned-python") or pytest.skip("tests/releases/run runs this")
    run = lab.train("job.ranks_per_node=2", "checkpoint.every_steps=3")
    undisturbed = series(run)

    staffel("submit", run.path, "--from-step", step, *ranks, f"job.python={pinned}")
    first, second = (event["versions"] for event in events(run, "versions"))
    assert (first["megatron-core"], first["torch"]) != (second["megatron-core"], second["torch"])
    assert [line["step"] for line in run.metrics.read() if line["attempt"] == 2] == list(range(step + 1, 11))
    assert series(run) == pytest.approx(undisturbed, abs=1e-5, rel=0)
