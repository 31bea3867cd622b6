import json
import re
import time
import tracemalloc
from pathlib import Path

import pytest
import yaml

from staffel.bundled import CONFIGS
from staffel.supervise.diagnosis.logs.judge import Log, judge_logs
from staffel.supervise.diagnosis.logs.signatures import Signatures

ENTRIES = yaml.safe_load((CONFIGS / "log_signatures.yaml").read_text())
SIGNATURES = Signatures(json.loads(json.dumps(ENTRIES)))
EXAMPLES = yaml.safe_load(Path(__file__).with_name("log_examples.yaml").read_text())

ECC = EXAMPLES["gpu-ecc"][0]
OOM = EXAMPLES["gpu-allocator"][0]
BUSY = EXAMPLES["gpu-busy"][0]
TIMEOUT = EXAMPLES["collective-timeout"][0]
PEER_LOST = EXAMPLES["peer-lost"][0]
NO_VERBS = EXAMPLES["no-verbs"][0]
TRACEBACK = ["Traceback (most recent call last):", '  File "train.py", line 3, in <module>', "    main()"]
STEPS = [f"step {step}  loss 2.5  lr 0.001" for step in range(10)]


def ended(reason="", what="JOB 7"):
    return f"slurmstepd: error: *** {what} ON n1 CANCELLED AT 2026-01-01T00:00:00{reason} ***"


def nccl(host, message, level="WARN"):
    return f"{host}:12:13 [0] NCCL {level} {message}"


def nccl_start(hosts=("n1", "n2"), each=2):
    size = len(hosts) * each
    message = "ncclCommInitRank comm 0x1 rank {} nranks {} cudaDev 0 - Init COMPLETE"
    return [nccl(hosts[rank // each], message.format(rank, size), "INFO") for rank in range(size)]


def torchrun_entry(host, rank, status):
    return [f"  host      : {host}", f"  rank      : {rank} (local_rank: 1)", f"  exitcode  : {status} (pid: 12)"]


def judge(*lines):
    return judge_logs([Log(lines)], SIGNATURES)


def judge_ranks(*logs, job=()):
    """One log a rank, with two ranks a host."""
    ranks = [Log(lines, f"n{rank // 2 + 1}", rank) for rank, lines in enumerate(logs)]
    return judge_logs([Log(job), *ranks], SIGNATURES)


def gist(verdict):
    return verdict.cause, verdict.retry, *verdict.culprits


def test_every_pattern_has_an_example_that_no_earlier_signature_matches():
    assert sorted(EXAMPLES) == sorted(entry["name"] for entry in ENTRIES)
    for entry in ENTRIES:
        lines = EXAMPLES[entry["name"]]
        assert [(found := SIGNATURES.find(line)) and found[0].name for line in lines] == [entry["name"]] * len(lines)
        for pattern in entry["match"]:
            assert any(re.search(pattern, line) for line in lines), pattern


def test_every_example_alone_gives_its_signatures_verdict():
    for entry in ENTRIES:
        cause, retry, role = entry["means"]
        for line in EXAMPLES[entry["name"]]:
            verdict = judge_logs([Log([line], "n2")], SIGNATURES)
            if entry.get("kind") in ("reason", "finish"):
                assert verdict is None, line
                continue
            assert verdict and (verdict.cause, verdict.retry) == (cause, retry), line
            assert role == "names" or bool(verdict.culprits) == (role in ("culprit", "suspect")), line
            assert verdict.proven == (role == "culprit" or entry["name"] in ("node-failure", "psslurm-node-failure")), (
                line
            )


def test_no_entry_hides_a_mistake():
    optional = ("kind", "alone", "everywhere", "explains", "raised_in")
    for entry in ENTRIES:
        assert entry["source"] and entry["says"].endswith(".")
        assert set(entry) <= {"name", "match", "means", "says", "source", *optional}
        assert set(entry.get("explains", ())) <= set(EXAMPLES)
        for change in (entry.get("alone", {}), entry.get("everywhere", {})):
            assert set(change) <= {"cause", "retry", "role", "says"}
            assert change.get("retry") in (None, "yes", "once", "no")
        for pattern in entry["match"]:
            # Lines are sifted by a pattern's start, so a second alternative would never be tried.
            bare = re.sub(r"\\.", "", pattern)
            while bare != (bare := re.sub(r"\([^()]*\)", "", re.sub(r"\[[^\]]*\]", "", bare))):
                pass
            assert "|" not in bare, pattern


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"match": [r"\d+ errors"]}, "plain characters"), ({"means": ["hardware", True, "culprit"]}, "yes, once, no")],
)
def test_a_faulty_entry_is_refused(change, complaint):
    with pytest.raises(ValueError, match=complaint):
        Signatures([{**ENTRIES[0], **change}])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpu-ecc", ("hardware", "yes", "node001")),
        ("gpu-unknown-error", ("hardware", "yes", "node001")),
        ("gpu-busy", ("hardware", "yes", "node001")),
        ("gpu-lost", ("hardware", "yes", "node001")),
        ("xid-memory", ("hardware", "yes", "node001")),
        ("xid-firmware", ("hardware", "yes", "node001")),
        ("unkillable", ("hardware", "yes", "node001")),
        ("node-failure", ("hardware", "yes", "node002")),
        ("job-node-failure", ("hardware", "yes")),
        ("device-assert", ("config", "no")),
        ("device-ordinal", ("config", "no")),
        ("locked-memory", ("config", "no")),
        ("no-verbs", ("config", "no")),
        ("bind-path", ("config", "no")),
        ("gpu-allocator", ("memory", "no")),
        ("host-oom-kill", ("memory", "no")),
        ("gpu-memory-outside-allocator", ("memory", "once", "node001")),
        ("loader-shared-memory", ("memory", "once")),
        ("ib-completion", ("network", "yes")),
        ("ib-port-error", ("network", "yes", "node001")),
        ("no-infiniband", ("network", "yes", "node001")),
        ("nccl-peer-lost", ("network", "yes")),
        ("port-in-use", ("network", "yes")),
        ("controller-silent", ("network", "yes")),
        ("collective-timeout", ("hang", "yes")),
        ("store-lost", ("unknown", "yes")),
        ("peer-lost", ("unknown", "yes")),
        ("step-cancelled", ("unknown", "yes")),
        ("rendezvous-timeout", ("unknown", "once")),
        ("not-finite", ("numerics", "once", "node001")),
        ("job-time-limit", ("time-limit", "yes")),
        ("job-cancelled", ("cancelled", "no")),
        ("quota", ("storage", "no")),
        ("checkpoint-write", ("storage", "once")),
        ("client-evicted", ("storage", "yes", "node001")),
        ("loop-device", ("storage", "yes", "node001")),
    ],
)
def test_well_known_failures_keep_their_meaning(name, expected):
    assert gist(judge_logs([Log(EXAMPLES[name][:1], "node001")], SIGNATURES)) == expected


def test_a_root_cause_beats_the_victims_that_came_before_it():
    verdict = judge_ranks([*TRACEBACK, PEER_LOST], [TIMEOUT], [TIMEOUT], [*TRACEBACK, ECC], [PEER_LOST])
    assert (*gist(verdict), verdict.ranks, verdict.proven) == ("hardware", "yes", "n2", (3,), True)
    assert verdict.detail.endswith(f"Rank 3 on n2 wrote: {ECC}")


@pytest.mark.parametrize(
    "lines",
    [
        [nccl("n2", "Cuda failure 'uncorrectable ECC error encountered'")],
        [f"[2026-01-01 00:00:00] {nccl('n2', ECC)}"],
        [f" 3: {ECC}", "srun: error: n1: tasks 0-1: Terminated", "srun: error: n2: tasks 2-3: Exited with exit code 1"],
        [f"3: {nccl('n2', 'Using network IB', 'INFO')}", f"3: {ECC}"],
        [*nccl_start(), nccl("n1", "comm 0x2 rank 3 nranks 4 cudaDev 1", "INFO"), f"[rank3]: {ECC}"],
        [f"[rank3]: {ECC}", "Root Cause (first observed failure):", *torchrun_entry("n2.example.org", 3, 1)],
        [
            f"1: [rank5]: {ECC}",
            "srun: error: n2: task 1: Exited with exit code 1",
            "srun: error: n6: task 5: Terminated",
        ],
        [f"n2: [rank3]: {ECC}"],
        ["Jan  1 00:00:00 n2 kernel: NVRM: Xid (PCI:0000:07:00): 48, pid=12"],
        [f"\x1b[31m3: [rank3]: {ECC}\x1b[0m\r\n", "srun: error: n2: task 3: Exited with exit code 1\r\n"],
    ],
)
def test_the_host_is_found_in_the_line_or_its_context(lines):
    assert gist(judge(nccl("n1", "Connection closed by remote peer n2<1>"), *lines)) == ("hardware", "yes", "n2")


def test_a_task_that_is_a_launcher_is_not_taken_for_a_rank():
    launcher = "E0101 torch/distributed/elastic/multiprocessing/api.py:869] failed (exitcode: 1) local_rank: 1"
    verdict = judge(f"[rank1]: {ECC}", launcher, "srun: error: n2: task 1: Exited with exit code 1")
    assert (verdict.culprits, verdict.ranks, verdict.proven) == ((), (1,), False)


def test_no_host_is_blamed_for_a_fault_that_most_report():
    assert gist(judge_ranks([], [], [BUSY], [BUSY], [], [])) == ("hardware", "yes", "n2")
    assert gist(judge_ranks([BUSY], [], [BUSY], [], [], [])) == ("config", "no")
    assert gist(judge_ranks([ECC], [], [ECC], [])) == ("config", "once")
    assert gist(judge(*(nccl(host, "NET/IB : Got async event : port error") for host in "abc"))) == ("network", "yes")
    assert gist(judge("srun: error: n[1-4]: tasks 0-15: Killed")) == ("unknown", "yes")


def test_a_missing_gpu_is_the_nodes_fault_only_if_the_others_have_theirs():
    missing = ["RuntimeError: CUDA error: invalid device ordinal"]
    assert gist(judge_ranks([], missing, [], missing)) == ("config", "no")
    assert gist(judge_ranks([], [], [], missing)) == ("hardware", "once", "n2")


def test_a_node_failure_blames_the_named_nodes_and_not_the_one_that_prints_it():
    end = ended(" DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS")
    verdict = judge(TIMEOUT, end, "srun: error: Node failure on n[2-3]", "srun: error: n1: task 0: Killed")
    assert (*gist(verdict), verdict.proven) == ("hardware", "yes", "n2", "n3", True)
    assert gist(judge(TIMEOUT, "srun: error: n1: task 0: Aborted", end)) == ("hardware", "yes")


@pytest.mark.parametrize(
    ("reason", "cause"),
    [
        (" DUE TO TIME LIMIT", "time-limit"),
        (" DUE TO PREEMPTION", "preempted"),
        (" DUE to SIGNAL Terminated", "cancelled"),
        ("", "cancelled"),
    ],
)
def test_the_jobs_end_explains_what_follows_and_not_what_came_before(reason, cause):
    wreckage = [
        *TRACEBACK,
        "KeyError: 1",
        TIMEOUT,
        *EXAMPLES["loader-shared-memory"],
        "srun: error: n2: task 2: Killed",
    ]
    assert judge(ended(what="STEP 7.0"), PEER_LOST, ended(reason), *wreckage).cause == cause
    assert judge_ranks([PEER_LOST], ["Fatal Python error: Bus error"], job=[ended(reason)]).cause == cause
    assert judge(OOM, ended(reason)).cause == "memory"
    assert judge(TIMEOUT, ended(reason)).cause == "hang"
    assert judge(*TRACEBACK, "KeyError: 1", ended(reason)).cause == "unknown"
    assert judge_ranks([TIMEOUT], [], job=[ended(reason)]).cause == "hang"


@pytest.mark.parametrize("reason", ["", " DUE to SIGNAL Killed", " DUE TO TASK FAILURE"])
def test_a_cancelled_step_is_not_taken_for_a_users_scancel(reason):
    assert gist(judge(ended(reason, "STEP 7.0"), "srun: error: n2: task 2: Killed")) == ("unknown", "yes")


def test_a_killed_task_is_the_suspect_and_those_ended_after_it_are_not():
    job = [
        "srun: error: n2: task 3: Killed",
        "srun: Terminating StepId=7.0",
        "srun: error: n1: tasks 0-1: Terminated",
        "srun: error: n3: task 4: Killed",
    ]
    verdict = judge_ranks([PEER_LOST], [], [*TRACEBACK, "EOFError"], [], [], job=job)
    assert (*gist(verdict), verdict.ranks, verdict.proven) == ("unknown", "yes", "n2", (3,), False)


def test_only_torchruns_root_cause_is_blamed():
    verdict = judge(
        "E0101 torch/distributed/elastic/multiprocessing/api.py:869] failed (exitcode: -11) local_rank: 1 (pid: 12)",
        *TRACEBACK,
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ",
        "Failures:",
        *torchrun_entry("n2.example.org", 6, -11),
        "Root Cause (first observed failure):",
        *torchrun_entry("n2.example.org", 5, -11),
    )
    assert (*gist(verdict), verdict.ranks) == ("unknown", "yes", "n2", (5,))


def test_ranks_that_the_watchdog_aborted_are_victims():
    assert gist(judge_ranks([TIMEOUT], [], [], [], job=["srun: error: n2: task 2: Aborted"])) == ("hang", "yes")
    assert gist(judge_ranks([PEER_LOST], [], [], job=["srun: error: n1: task 0: Aborted"])) == ("unknown", "yes")
    assert gist(judge_ranks([PEER_LOST], [], [], job=["srun: error: n2: task 2: Aborted"])) == ("unknown", "yes", "n2")


def test_a_hang_points_at_the_silent_rank_only_if_it_stands_alone():
    verdict = judge_ranks([TIMEOUT], [TIMEOUT], [], [TIMEOUT])
    assert (*gist(verdict), verdict.ranks, verdict.proven) == ("hang", "yes", "n2", (2,), False)
    assert gist(judge_ranks([TIMEOUT], [], [], [TIMEOUT])) == ("hang", "yes")
    assert gist(judge_ranks([TIMEOUT], [TIMEOUT], [TIMEOUT], [TIMEOUT])) == ("hang", "yes")


def test_a_failed_transfer_points_at_the_peer_and_never_at_the_reporter():
    start = [nccl(f"n{node}", f"Bootstrap: Using ib0:192.0.2.{node}<0>", "INFO") for node in (1, 2, 3)]
    complaint = "NET/IB : Got completion from peer 192.0.2.{}<38560> with error 12, opcode 0"
    assert gist(judge(*start, nccl("n1", complaint.format(2)), TIMEOUT)) == ("network", "yes", "n2")
    assert gist(judge(*start, nccl("n1", complaint.format(2)), nccl("n2", complaint.format(1)))) == ("network", "yes")


def test_a_port_error_explains_victims_and_outranks_nothing_else():
    port = nccl("n2", "NET/IB : Got async event : port error")
    assert gist(judge(port, *EXAMPLES["ib-completion"], TIMEOUT)) == ("network", "yes", "n2")
    assert judge(port, OOM).cause == "memory"
    assert judge(port, ended(" DUE TO TIME LIMIT"), PEER_LOST).cause == "time-limit"
    assert judge(port, *STEPS) is None


def test_a_fall_back_to_tcp_is_no_cause_unless_one_host_stands_out():
    def no_device(*hosts):
        return [nccl(host, "NET/IB : No device found.", "INFO") for host in hosts]

    assert judge(NO_VERBS, OOM).cause == "memory"
    assert gist(judge(NO_VERBS, PEER_LOST)) == ("unknown", "yes")
    assert gist(judge(*no_device("n1"), TIMEOUT)) == ("hang", "yes")
    assert gist(judge(*no_device("n1", "n2"), *nccl_start(), TIMEOUT)) == ("hang", "yes")
    assert gist(judge(*no_device("n2"), *nccl_start(), TIMEOUT)) == ("network", "yes", "n2")
    assert judge_ranks([NO_VERBS, "new weights"], [NO_VERBS]) is None


def test_a_healthy_log_gives_no_verdict():
    lines = [
        "+ grep -c 'CUDA out of memory' old.log",
        "  check_for_nan_in_loss_and_grad .................. True",
        "  distributed_timeout_minutes ..................... 10",
        "  retry_on ........................................ Input/output error, Stale file handle",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING=1 NCCL_IB_TIMEOUT=22",
        "WARNING: Skipping mount /data [binds]: /data doesn't exist in container",
        "io.py:13: UserWarning: No image extension: OSError: libjpeg.so: cannot open shared object file",
        "Could not import apex: ModuleNotFoundError: No module named 'apex'",
        nccl("n1", "NET/Plugin: Error: libnccl-net.so: cannot open shared object file", "INFO"),
        NO_VERBS,
        "srun: Job 7 step creation temporarily disabled, retrying (Requested nodes are busy)",
        " iteration 1/ 10 | lm loss: 1.1E+01 | number of skipped iterations: 0 | number of nan iterations: 0 |",
        "wandb: WARNING Network error (ConnectionResetError: Connection reset by peer), entering retry loop.",
        "Exception ignored in: <function _Loader.__del__ at 0x7f>",
        *TRACEBACK,
        "FileNotFoundError: [Errno 2] No such file or directory: '/tmp/pymp-1'",
    ]
    assert judge(*lines) is None
    assert judge(*lines, OOM).cause == "memory"
    assert judge() is None


def test_an_error_that_training_survived_is_not_the_cause():
    survived = ["slurm_script: line 2: module: command not found", OOM, *TRACEBACK, "KeyError: 1", *STEPS]
    assert judge(*survived) is None
    assert judge(*survived, TIMEOUT).cause == "hang"
    assert judge(*survived, ended(" DUE TO TIME LIMIT")).cause == "time-limit"
    assert judge(*survived, *TRACEBACK, "ValueError: 2").detail.endswith("ValueError: 2")
    assert judge(ended(" DUE TO JOB REQUEUE"), *STEPS * 20, OOM).cause == "memory"


def test_steps_flushed_after_a_failure_do_not_hide_it():
    assert judge(OOM, *STEPS, "srun: error: n1: task 0: Exited with exit code 1").cause == "memory"
    assert judge(*TRACEBACK, "KeyError: 1", *STEPS, PEER_LOST).detail.endswith("KeyError: 1")


def test_an_unknown_traceback_is_quoted_and_blames_nobody():
    lines = [*TRACEBACK, '    raise Odd("CUDA out of memory")', "package.Odd: no such luck"]
    verdict = judge(*(f"{task}: {line}" for line in lines[:3] for task in (0, 1)), f"0: {PEER_LOST}", f"1: {lines[-1]}")
    assert (*gist(verdict), verdict.ranks) == ("unknown", "yes", ())
    assert verdict.detail.endswith("Rank 1 wrote: package.Odd: no such luck")
    assert judge(*lines, TIMEOUT).detail.endswith("package.Odd: no such luck")


def test_running_out_of_gpu_memory_comes_with_advice():
    detail = judge(*TRACEBACK, OOM, "srun: error: n1: task 0: Exited with exit code 1").detail
    assert all(words in detail for words in ("micro-batch", "recomputation", "parallelism", "55.88 GiB"))


@pytest.mark.parametrize("filler", ["x", "\r 12%|##  | 3/25", "\0"])
def test_a_cause_is_found_inside_an_endless_line_and_quoted_briefly(filler):
    padding = filler * (300_000 // len(filler))
    detail = judge(f"{padding} {ECC} {padding}").detail
    assert "uncorrectable ECC" in detail and len(detail) < 600


@pytest.mark.parametrize(
    "piece",
    ["a", "1", " ", "a.", "A", "a1", "Error: ", "FATAL: destination ", "a:1:1 NCCL ", "srun: error: ", "\x1b[1"],
)
def test_no_line_takes_long(piece):
    start = time.process_time()
    judge(TRACEBACK[0], piece * (200_000 // len(piece)))
    assert time.process_time() - start < 2


def test_garbled_lists_name_nobody():
    for line in ("srun: error: Node failure on n[3-1]", "srun: error: n[1-: tasks 9-2,: Killed"):
        assert judge(line).culprits == ()


def test_memory_does_not_grow_with_the_log():
    tracemalloc.start()
    judge_logs([Log(f"[rank{line % 4}]: {PEER_LOST} {line}" for line in range(2000))], SIGNATURES)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 100_000


def test_thousands_of_ranks_are_judged_quickly():
    start = time.process_time()
    verdict = judge_ranks(*[[NO_VERBS, TIMEOUT]] * 4095, [NO_VERBS])
    assert gist(verdict) == ("hang", "yes", "n2048")
    assert time.process_time() - start < 3
