import os
import subprocess

from staffel.system import processes


def test_a_zombie_has_an_identity_but_no_state():
    with subprocess.Popen(["true"]) as child:
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        known = processes.identity(child.pid)
        assert known and known["pid"] == child.pid
        assert processes.state(known) is None
    assert processes.state(processes.identity(os.getpid()))
