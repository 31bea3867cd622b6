"""A checkpoint of format 2 must resume for good. Never make `format-2.tar.xz` anew.

It holds a run of six steps at TP2 x DP3, cut down to its records and its checkpoint of step 3.
"""

import pytest
from support.lab import layout
from support.stored_runs import TOKENS, assert_repeats, recorded_metrics


@pytest.mark.slow
def test_it_resumes_on_one_rank_with_the_losses_that_it_recorded(lab, unpack):
    run = unpack("format-2.tar.xz", "old")
    recorded = recorded_metrics(run)
    lab.resume(run, TOKENS, *layout(1, tensor=1), from_step=3, update_code=True)
    assert_repeats(run, 3, recorded)
