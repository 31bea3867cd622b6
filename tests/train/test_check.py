"""`staffel check` against planted faults. Transformer Engine cannot run here, so torch's kernels stand in for it."""

import os
import socket
from functools import partial
from unittest import mock

import pytest
from support import ROOT, rank_faults, staffel_json
from support.lab import layout

from staffel.experiments.check_results import judge_check
from staffel.experiments.check_run import check_overrides
from staffel.models.training_rules import validate
from staffel.spec.findings import Findings
from staffel.spec.loading.load import load_spec
from staffel.train.startup.device_checks import tcp_bytes_received
from staffel.workloads.megatron.job import MegatronWorkload

slow = pytest.mark.slow


def results(rows):
    return {row.name: row.result for row in rows}


@slow
def test_a_sound_pipeline_passes(lab):
    found = results(judge_check(lab.check(*layout(4, tensor=2, pipeline=2))))
    assert found == dict.fromkeys(found, "pass") | {"network": "skipped", "kernels": "skipped"}


@slow
@pytest.mark.parametrize("step", [2, 4])
def test_a_resume_that_loses_the_optimizers_state_fails(lab, step):
    found = results(judge_check(lab.check(rank_fault=partial(rank_faults.forget_moments, step))))
    assert (found["save"], found["resume"]) == ("pass", "fail")


@slow
@pytest.mark.parametrize(("factor", "result"), [(1.0, "pass"), (1.05, "fail")])
def test_kernels_that_give_other_losses_fail(lab, factor, result):
    with mock.patch.object(MegatronWorkload, "self_test_tasks", return_value=["replay", "compare_kernels"]):
        submission = lab.check(rank_fault=partial(rank_faults.scale_compared_losses, factor))
    path = submission.run.events.path
    path.write_text(path.read_text().replace('"kernels": "torch"', '"kernels": "transformer_engine"'))
    assert results(judge_check(submission))["kernels"] == result


@slow
def test_a_fall_back_to_tcp_ends_the_training_at_once(lab):
    run = lab.train(*layout(2), "job.retries=2", rank_fault=rank_faults.expect_fast_network, ends="failed")
    assert (run.last_attempt(), run.metrics.read()) == (1, [])
    assert "fell back to TCP" in run.events.read()[-1]["detail"]


@slow
def test_a_python_without_torch_fails_the_software_and_nothing_else(lab):
    answer = staffel_json("check", lab.spec, "job.python=/usr/bin/python3", status=1)
    (failed,) = (row for row in answer["checks"] if row["result"] == "fail")
    assert (answer["passed"], failed["name"]) == (False, "software")
    assert "No module named" in failed["detail"]


def test_only_tcp_is_counted():
    before = tcp_bytes_received()
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as sender:
        for one, other, expected in [(*socket.socketpair(), 0), (sender, server.accept()[0], 5000)]:
            with one, other:
                one.sendall(bytes(5000))
                other.recv(5000, socket.MSG_WAITALL)
                assert tcp_bytes_received() - before == pytest.approx(expected, abs=2)
                assert os.get_blocking(other.fileno())


@pytest.mark.parametrize(
    "overrides",
    [
        ("site=leonardo", "job.qos=boost_qos_bprod"),
        ("site=lumi-g", "parallel.pipeline=8", "parallel.virtual_pipeline=4", "parallel.context=2", "job.nodes=64"),
        ("site=juwels-booster", "parallel.split=[18,14]", "optim.schedule=wsd", "job.partition=largebooster"),
    ],
)
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_big_spec_shrinks_to_a_valid_one_of_the_same_width(overrides, nodes):
    findings = Findings(dry_run=True)
    full, _ = load_spec(ROOT / "configs/teuken7b.yaml", overrides, findings)
    trial, _ = load_spec(ROOT / "configs/teuken7b.yaml", [*overrides, *check_overrides(full, nodes)], findings)
    validate(trial, findings)
    assert (findings.errors, trial.job.partition == "largebooster") == ([], False)
    assert (trial.allocated_nodes, trial.model.hidden, trial.parallel.tensor) == (nodes, 4096, 2)
