"""Checks the trainer on one GPU, through the real `submit` command, and reports before its time is up.

Each check runs in a process of its own, so that one that hangs can be ended. PYTHON names the Python to use.
"""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from gpu import checks, wheels
from gpu.call import Call
from support import ROOT

# What a call keeps back, to end a check and pack the logs.
_CLOSING_SECONDS = 10
# What --list allows a call for installing the wheels.
_SETUP_SECONDS = 40
_LOGS = ("*.log", "*/*.jsonl", "*/jobs/*.log", "*/attempts/*/*.log", "*/attempts/*/stacks.txt")
_SPECS = ("*/submissions/*/spec.json", "*/submissions/*/job.sbatch")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tests/gpu/run", description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", metavar="CHECK|KEY=VALUE", help="the checks (default: all), and overrides for Teuken")
    add("--list", action="store_true", help="describe the checks, and divide them into calls")
    add("--cpu", action="store_true", help="rehearse without a GPU, on small shapes")
    add("--out", type=Path, metavar="DIR", help="leave the report, the logs and the profile here")
    add("--seconds", type=float, default=540, help="end within this time (default: %(default)s)")
    add("--wheels", type=Path, metavar="DIR", help="take what this Python lacks from these wheels, offline")
    add("--fetch-wheels", type=Path, metavar="DIR", help="download those wheels, on a machine with an index")
    add("--for-python", default="3.12", metavar="X.Y", help="the Python to download for (default: %(default)s)")
    add("--for-arch", default="x86_64", metavar="ARCH", help="the processor to download for (default: %(default)s)")
    options = parser.parse_intermixed_args()
    options.overrides = [word for word in options.words if "=" in word]
    options.names = [word for word in options.words if "=" not in word] or list(checks.SECONDS)
    if unknown := [name for name in options.names if name not in checks.SECONDS]:
        parser.error(f"there is no check called {unknown[0]}. The checks are {', '.join(checks.SECONDS)}.")
    return options


def main() -> int:
    options = parse_options()
    if options.list:
        list_checks(options.names, options.seconds)
        return 0
    if options.fetch_wheels:
        wheels.fetch(options.fetch_wheels, options.for_python, options.for_arch)
        return 0
    started = time.monotonic()
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    out = (options.out or Path(tempfile.mkdtemp(prefix="gpu-checks-"))).absolute()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        call = Call(not options.cpu, options.overrides, Path(scratch), out)
        deadline = started + options.seconds - _CLOSING_SECONDS
        try:
            python = prepare_python(call, options.wheels, deadline)
            has_passed = run_checks(call, python, options.names, deadline)
        finally:
            pack_logs(call)
    verdict = "passed" if has_passed else "did not pass"
    call.say(f"The {'checks' if call.on_gpu else 'rehearsal'} {verdict}, in {time.monotonic() - started:.0f} s: {out}")
    return int(not has_passed)


def list_checks(names: list[str], call_seconds: float) -> None:
    calls: list[list[str]] = [[]]
    for name in names:
        print(f"{name:13} {checks.SECONDS[name]:4} s  {checks.summary(name)}")
        needed = _SETUP_SECONDS + _CLOSING_SECONDS + sum(checks.SECONDS[each] for each in [*calls[-1], name])
        if calls[-1] and needed > call_seconds:
            calls.append([])
        calls[-1].append(name)
    print(f"\nThe times are estimates for an H100. In calls of at most {call_seconds:g} s:")
    print("\n".join(f"  tests/gpu/run {' '.join(each)}" for each in calls))


def prepare_python(call: Call, folder: Path | None, deadline: float) -> Path:
    """Return a Python that has Staffel, torch and megatron-core, after reporting its versions and its GPU."""
    python = Path(sys.executable)
    if folder:
        python = wheels.install(folder.absolute(), call.scratch / "venv", deadline - time.monotonic())
    elif not python.with_name("submit").exists() and "PYTHON" not in os.environ:
        python = Path(os.environ.get("STAFFEL_VENV", ROOT / ".venv"), "bin/python").absolute()
    if not python.with_name("submit").exists():
        sys.exit(f"Staffel is not installed for {python}. Add --wheels DIR, or run `launch/setup hf` first.")
    status = run_module(call, [python, "-m", "gpu.versions"], deadline)
    if status != 0:
        sys.exit("No check ran, since " + ("the time ran out." if status is None else "this machine is not ready."))
    return python


def run_checks(call: Call, python: Path, names: list[str], deadline: float) -> bool:
    """Run those checks for which there is time, and return whether all ran and passed."""
    statuses = {}
    for name in names:
        # A check that is cut off has wasted the GPU's time. The first always starts, so that every call gets on.
        needed_seconds = checks.SECONDS[name] if call.on_gpu and statuses else 0
        if time.monotonic() + needed_seconds >= deadline:
            continue
        started = time.monotonic()
        statuses[name] = status = run_module(call, [python, "-m", "gpu.machine", name], deadline)
        if status is None:
            call.report("FAIL", name, "The call's time ran out, and the check was ended.")
        elif status < 0:
            call.report("FAIL", name, f"The check was ended by {signal.Signals(-status).name}.")
        call.report("", name, f"took {time.monotonic() - started:.0f} s")
    if left := [name for name in names if name not in statuses]:
        call.say(f"There was no time for these, which need another call: {shlex.join(left)}")
    return not left and all(status == 0 for status in statuses.values())


def run_module(call: Call, command: list, deadline: float) -> int | None:
    """Return the command's exit status, or None if it was still running at the deadline."""
    # A user's own settings and list of runs must neither steer the checks nor be changed by them.
    own = dict.fromkeys(("XDG_CONFIG_HOME", "XDG_STATE_HOME"), str(call.scratch))
    process = subprocess.Popen(command, env=os.environ | own | call.as_variables(), start_new_session=True)
    try:
        return process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        return None
    finally:
        # This reaches `submit`, with which the supervisor and the ranks die.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def pack_logs(call: Call) -> None:
    with tarfile.open(call.out / "logs.tar.gz", "w:gz") as archive:
        for path in sorted(path for pattern in (*_LOGS, *_SPECS) for path in call.runs.glob(pattern)):
            archive.add(path, path.relative_to(call.runs))


if __name__ == "__main__":
    sys.exit(main())
