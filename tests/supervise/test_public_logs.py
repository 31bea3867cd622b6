"""Logs from public bug reports get the answers that their threads arrived at."""

from pathlib import Path

import pytest
import yaml

from staffel.report.diagnose import bundled_signatures
from staffel.supervise.diagnosis.logs.judge import Log, judge_logs
from staffel.supervise.diagnosis.logs.signatures import Signatures

SIGNATURES = Signatures(bundled_signatures())
CASES = yaml.load(Path(__file__).with_name("public_logs.yaml").read_bytes(), yaml.CSafeLoader)


@pytest.mark.parametrize("name", CASES)
def test_a_public_log_gets_the_answer_of_its_thread(name):
    case = CASES[name]
    verdict = judge_logs([Log(case["log"].splitlines())], SIGNATURES)
    assert (verdict and [verdict.cause, verdict.retry != "no", *verdict.culprits]) == case["right"]
    assert verdict is None or case.get("quotes", "") in verdict.detail
