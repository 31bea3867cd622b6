import os
import subprocess

from staffel.system import processes


def test_a_child_that_has_ended_at_once_is_still_identified_and_does_not_live():
    with subprocess.Popen(["true"]) as child:
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        known = processes.identity(child.pid)
        assert known and known["pid"] == child.pid
        assert processes.state(known) is None
    assert processes.state(processes.identity(os.getpid()))
