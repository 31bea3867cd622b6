"""Real agents and a real agent server, on loopback."""

import socket
import threading
from contextlib import closing

import pytest
from support import wait_for

from staffel.run.directory import Run
from staffel.supervise.agents.agent import Agent
from staffel.supervise.agents.agent_main import SupervisorMonitor
from staffel.supervise.agents.agent_server import AgentServer
from staffel.supervise.agents.protocol import AgentConfig, AwakeClock, KillRanks, WatchRanks


@pytest.fixture
def server():
    with closing(AgentServer(["a", "b"], "secret", 1.0, "127.0.0.1")) as server:
        yield server


@pytest.fixture
def agent(server, tmp_path):
    config = AgentConfig(["127.0.0.1"], server.port, "secret", str(tmp_path / "heartbeats"), 0.2, 1.0)
    (thread := threading.Thread(target=Agent(config, "a").serve, daemon=True)).start()
    wait_for(lambda: server.nodes["a"].status)
    yield thread
    server.dismiss("a")
    thread.join(10)
    assert not (tmp_path / "heartbeats").exists()


def test_the_rendezvous_port_is_kept_from_others_and_open_to_rank_0(server, agent):
    port = server.request({"a": WatchRanks("0", [0])}, 10)["a"]
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(("127.0.0.1", port))
    with socket.create_server(("127.0.0.1", port)) as rank_0:
        assert rank_0.getsockname()[1] == port


@pytest.mark.slow
@pytest.mark.parametrize(
    "greeting",
    [b'{"token": "guess", "node": "a"}\n', b'{"token": "secret", "node": "z"}\n', b"GET /\n", b"[]\n", b"x" * 2000],
)
def test_a_caller_that_is_no_agent_is_dropped_and_disturbs_nothing(server, agent, greeting):
    with socket.create_connection(("127.0.0.1", server.port), timeout=10) as caller:
        caller.sendall(greeting)
        assert caller.recv(100) == b""
    assert list(server.request({"a": KillRanks()}, 10)) == ["a"]


@pytest.mark.slow
def test_a_silent_node_is_not_waited_for_and_a_busy_one_is_not_silent(server, agent):
    with socket.create_connection(("127.0.0.1", server.port)) as mute:
        mute.sendall(b'{"token": "secret", "node": "b"}\n')
        wait_for(lambda: server.nodes["b"].connection)
        assert list(server.request({"a": KillRanks(), "b": KillRanks()}, 600)) == ["a"]
    assert (server.is_silent("a"), server.is_silent("b")) == (False, True)


def test_an_agent_calls_again_after_a_broken_connection(server, agent):
    (broken := server.nodes["a"].connection).socket.shutdown(socket.SHUT_RDWR)
    assert wait_for(lambda: server.nodes["a"].connection not in (broken, None), 10)


def test_time_in_which_the_job_was_suspended_does_not_count(monkeypatch):
    times = iter([0, 1, 3601])
    monkeypatch.setattr("time.monotonic", lambda: next(times))
    clock = AwakeClock(2)
    assert (clock.tick(), clock.tick()) == (1, 3)


def test_an_agent_that_is_cut_off_does_not_end_a_job_whose_supervisor_lives(tmp_path):
    (run := Run(tmp_path)).create()
    monitor = SupervisorMonitor(run.submission(1), "7", silence_seconds=10, turn=0)
    for second in range(60):
        run.supervisor_heartbeat_file("7").write_text(str(second))
        assert not monitor.is_supervisor_gone(second)
    assert any(monitor.is_supervisor_gone(second) for second in range(60, 75))
