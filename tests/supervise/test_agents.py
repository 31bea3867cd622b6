"""Real agents and a real switchboard, on loopback."""

import socket
import threading
from contextlib import closing

import pytest
from support import wait_for

from staffel.run.directory import Run
from staffel.supervise.agents.agent import Agent
from staffel.supervise.agents.agent_main import Vigil
from staffel.supervise.agents.agent_server import Switchboard
from staffel.supervise.agents.protocol import AwakeClock, Briefing


@pytest.fixture
def board():
    with closing(Switchboard(["a", "b"], "secret", 1.0, "127.0.0.1")) as board:
        yield board


@pytest.fixture
def agent(board, tmp_path):
    briefing = Briefing(["127.0.0.1"], board.port, "secret", str(tmp_path / "beacons"), 0.2, 1.0)
    (thread := threading.Thread(target=Agent(briefing, "a").serve, daemon=True)).start()
    wait_for(lambda: board.nodes["a"].status)
    yield thread
    board.dismiss("a")
    thread.join(10)
    assert not (tmp_path / "beacons").exists()


def test_the_rendezvous_port_is_kept_from_others_and_open_to_rank_0(board, agent):
    port = board.ask("watch", {"a": {"launch": "0", "ranks": [0]}}, 10)["a"]
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(("127.0.0.1", port))
    with socket.create_server(("127.0.0.1", port)) as rank_0:
        assert rank_0.getsockname()[1] == port


@pytest.mark.parametrize(
    "greeting",
    [b'{"token": "guess", "node": "a"}\n', b'{"token": "secret", "node": "z"}\n', b"GET /\n", b"[]\n", b"x" * 2000],
)
def test_a_caller_that_is_no_agent_is_dropped_and_disturbs_nothing(board, agent, greeting):
    with socket.create_connection(("127.0.0.1", board.port), timeout=10) as caller:
        caller.sendall(greeting)
        assert caller.recv(100) == b""
    assert list(board.ask("clear", {"a": {}}, 10)) == ["a"]


def test_a_silent_node_is_not_waited_for_and_a_busy_one_is_not_silent(board, agent):
    with socket.create_connection(("127.0.0.1", board.port)) as mute:
        mute.sendall(b'{"token": "secret", "node": "b"}\n')
        wait_for(lambda: board.nodes["b"].line)
        assert list(board.ask("clear", {"a": {}, "b": {}}, 600)) == ["a"]
    assert (board.is_silent("a"), board.is_silent("b")) == (False, True)


def test_an_agent_calls_again_after_a_broken_connection(board, agent):
    (line := board.nodes["a"].line).connection.shutdown(socket.SHUT_RDWR)
    assert wait_for(lambda: board.nodes["a"].line not in (line, None), 10)


def test_time_in_which_the_job_was_suspended_does_not_count(monkeypatch):
    times = iter([0, 1, 3601])
    monkeypatch.setattr("time.monotonic", lambda: next(times))
    clock = AwakeClock(2)
    assert (clock.tick(), clock.tick()) == (1, 3)


def test_an_agent_that_is_cut_off_does_not_end_a_job_whose_supervisor_lives(tmp_path):
    (run := Run(tmp_path)).create()
    vigil = Vigil(run.submission(1), "7", silence_seconds=10, turn=0)
    for second in range(60):
        run.pulse("7").write_text(str(second))
        assert not vigil.is_over(second)
    assert any(vigil.is_over(second) for second in range(60, 75))
