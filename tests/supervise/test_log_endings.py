"""How a job ended weighs more than a stray traceback, and a verdict quotes the reason that the log gives."""

import subprocess
import sys

import pytest

from staffel.report.diagnose import bundled_signatures
from staffel.supervise.diagnosis.logs.judge import Log, judge_logs
from staffel.supervise.diagnosis.logs.signatures import Signatures

SIGNATURES = Signatures(bundled_signatures())
FINISHED = "[after training is done] datetime: 2026-01-01 00:00:00"
EXITED = "srun: error: n1: task 0: Exited with exit code 1"
TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***"
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
PROGRAM = """
import atexit, multiprocessing.util, threading, traceback, weakref
def fail(*_):
    open("/no/such/file")
def fail_twice():
    try:
        fail()
    except OSError:
        fail()
def caught():
    try:
        fail()
    except OSError:
        traceback.print_exc()
"""


def judge(*lines):
    return judge_logs([Log(lines)], SIGNATURES)


def raised(exception, function="<module>"):
    return ["Traceback (most recent call last):", f'  File "train.py", line 3, in {function}', "    f()", exception]


def steps(*norms, loss="2.5", scale=1.0):
    return [
        f" iteration {step}/ 99 | lm loss: {loss} | loss scale: {scale} | grad norm: {norm} |"
        for step, norm in enumerate(norms)
    ]


@pytest.mark.parametrize(
    "code",
    [
        "atexit.register(fail)",
        "atexit.register(fail_twice)",
        "weakref.finalize(fail, fail)",
        "multiprocessing.util.Finalize(None, fail, exitpriority=0)",
        "type('Loader', (), {'__del__': fail})()",
        "threading.Thread(target=fail).start()",
        "threading.Thread(target=fail_twice).start()",
        "caught()",
        "fail()",
        "fail_twice()",
        "caught(); fail()",
        "atexit.register(fail); fail()",
    ],
)
def test_a_traceback_after_the_last_step_is_a_failure_only_if_python_exits_with_one(code):
    done = subprocess.run([sys.executable, "-S", "-c", PROGRAM + code], capture_output=True, text=True)
    printed = done.stderr.splitlines()
    assert "FileNotFoundError" in done.stderr
    for logs in ([Log([FINISHED, *printed])], [Log(printed), Log([FINISHED])]):
        assert (judge_logs(logs, SIGNATURES) is not None) == bool(done.returncode)


def test_exit_handlers_of_ranks_that_share_a_log_are_no_failure_and_hide_none():
    lines = ["Error in atexit._run_exitfuncs:", *raised("FileNotFoundError: gone", "save")]
    interleaved = [line for line in lines for _rank in range(3)]
    assert judge(*interleaved) is None
    assert judge(*interleaved, *raised("KeyError: 1")).detail.endswith("KeyError: 1")


def test_a_finished_training_hides_no_later_failure():
    thread = ["Exception in thread Thread-1:", *raised("OSError: [Errno 122] Disk quota exceeded", "run")]
    assert judge(FINISHED, *thread).cause == "storage"
    assert judge(FINISHED, *raised("KeyError: 1", "run"), EXITED).detail.endswith("KeyError: 1")
    assert judge(FINISHED, *steps(1, 1, 1), *raised("KeyError: 1", "run")).detail.endswith("KeyError: 1")
    assert judge(FINISHED, TIME_LIMIT).cause == "time-limit"


def test_an_error_before_the_finish_was_survived():
    assert judge("torch.OutOfMemoryError: CUDA out of memory.", "halving the batch", FINISHED) is None


def test_a_finish_below_a_fatal_error_does_not_hide_it():
    assert judge(*raised("OSError: [Errno 122] Disk quota exceeded"), FINISHED).cause == "storage"
    assert judge("python: can't open file 'train.py'", "Training completed").cause == "config"


def test_a_traceback_that_comes_with_a_warning_does_not_forbid_a_restart():
    missing = "ModuleNotFoundError: No module named 'apex'"
    warning = "WARNING: could not load the fused kernels"
    assert judge(warning, *raised(missing, "load"), TIME_LIMIT).cause == "time-limit"
    logged = [f"W0101 00:00:00.0 convert_frame.py:1] {line}" for line in raised("KeyError: 1", "compile")]
    assert judge(*logged, TIME_LIMIT).cause == "time-limit"
    assert judge(warning, *raised(missing), TIME_LIMIT).cause == "config"


@pytest.mark.parametrize(
    "report",
    [
        " iteration {}/ 99 | loss scale: 1.0 | grad norm: nan | number of nan iterations: 0 |",
        "[titan] step: {}  loss:     nan  grad_norm:     nan  memory: 12GiB",
        "{{'loss': 0.0, 'grad_norm': nan, 'learning_rate': 1e-05, 'epoch': 0.{}}}",
        "iter {}: loss nan, time 12.5ms",
        "Epoch 0: {}/99 [00:12<00:40, 1.2it/s, train_loss=nan.0]",
        "Step {} | Loss: inf",
    ],
)
def test_numbers_that_are_not_finite_to_the_logs_end_are_a_failure(report):
    diverged = [*steps(1, 1), *(report.format(step) for step in range(2, 300))]
    for ending in ([], [FINISHED], [TIME_LIMIT], [EXITED]):
        verdict = judge(*diverged, *ending)
        assert (verdict.cause, verdict.retry, verdict.culprits) == ("numerics", "once", ())
        assert report.format(2).strip() in verdict.detail
    assert judge(*diverged, *steps(1)) is None


def test_skipped_steps_are_no_divergence():
    assert judge(*steps(1, "nan", 1, "inf", "nan")) is None
    assert judge(*steps(*["nan"] * 9, scale=65536.0)) is None
    assert judge(*(f"{task}: {steps('nan')[0]}" for task in range(8))) is None
    assert judge("epoch 0: best_loss=inf") is None


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        (["ncclInternalError: Internal check failed.", "Last error:", "Attribute busid not found"], "busid not found"),
        (["ncclRemoteError: A call failed", "Last error:", "Net : the peer at 192.0.2.2 went away"], "192.0.2.2"),
        (["n1:1:2 [0] NCCL WARN Cuda failure 'not permitted'", "NCCL error in: a.cpp:1"], "not permitted"),
        (["error: pyxis: container start failed", "error: pyxis:     enroot-nsenter: failed to fork"], "to fork"),
        (["terminate called after throwing an instance of 'E'", "  what():  odd size"], "odd size"),
        (["2026-01-01 ERROR the tokenizer has no end token", EXITED], "no end token"),
        ([f"2026-01-01 00:00:00 {line}" for line in raised("KeyError: 'lr'")], "KeyError: 'lr'"),
        (raised("KeyError: 'lr'")[1:], "KeyError: 'lr'"),
    ],
)
def test_the_reason_that_the_log_gives_is_quoted(lines, reason):
    assert reason in judge(*lines).detail


def test_an_empty_last_error_and_an_error_that_was_survived_are_not_quoted():
    assert "goodbye" not in judge("ncclInternalError: Internal check failed.", "Last error:", "", "goodbye").detail
    assert "upload" not in judge("ERROR the upload failed", *steps(1, 1, 1), EXITED).detail


def test_the_last_exception_of_a_chain_decides_and_the_first_is_quoted():
    chain = "The above exception was the direct cause of the following exception:"
    verdict = judge(*raised("socket.gaierror: unknown name"), chain, *raised("httpx.ConnectError: no route"))
    assert verdict.cause == "network" and "unknown name" in verdict.detail


def test_whatever_megatrons_argument_check_raises_is_final():
    verdict = judge(*raised("AssertionError", "validate_args"))
    assert (verdict.cause, verdict.retry) == ("config", "no")


def test_an_unlabelled_hardware_error_blames_only_a_host_that_failed_alone():
    teardown = ["srun: Terminating StepId=7.0", "srun: error: n3: task 2: Terminated"]
    verdict = judge(ECC, EXITED, *teardown)
    assert (verdict.culprits, verdict.proven) == (("n1",), False)
    assert judge(ECC, EXITED, "srun: error: n2: task 1: Exited with exit code 1", *teardown).culprits == ()
    assert judge(ECC, "RuntimeError: Connection closed by peer", EXITED, *teardown).culprits == ()


def test_a_bus_error_is_a_hosts_own_only_if_the_others_have_none():
    def bus_error(task):
        return f"srun: error: n{task}: task {task}: Bus error"

    assert judge(bus_error(1), "srun: error: n2: task 2: Terminated").culprits == ("n1",)
    assert judge(bus_error(1), bus_error(2)).culprits == ()


def test_an_exception_without_a_traceback_is_a_failure_only_at_the_logs_end():
    assert judge(*steps(1), "ValueError: no such luck", "Try another.").detail.endswith("ValueError: no such luck")
    assert judge("ValueError: no such luck", *steps(1)) is None
    assert judge("ValueError: no such luck", *["loading"] * 30) is None
    assert judge("the upload gave ValueError: no such luck") is None


def test_a_traceback_that_breaks_off_is_a_failure():
    assert "breaks off" in judge(*raised("")[:-1]).detail


def test_a_stack_that_python_prints_without_an_exception_is_no_failure():
    code = "import logging, traceback; logging.error('%d', 'x'); traceback.print_stack()"
    printed = subprocess.run([sys.executable, "-S", "-c", code], capture_output=True, text=True, check=True).stderr
    assert "Call stack:" in printed
    assert judge(*printed.splitlines(), "Done") is None


def test_a_mistake_in_the_handler_of_a_lost_peer_does_not_forbid_a_restart():
    chain = "During handling of the above exception, another exception occurred:"
    lost = raised("RuntimeError: Connection closed by peer", "step")
    assert judge(*lost, chain, *raised("NameError: name 'logger' is not defined")).retry == "yes"
