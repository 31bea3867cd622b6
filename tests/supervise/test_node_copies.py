"""Agents' copiers as threads of one process, on loopback, each with a directory for its disk."""

import dataclasses
import os
import socket
import struct
from pathlib import Path

import pytest
from support import wait_for

from staffel.run.directory import write_json
from staffel.storage.copier import Copier, items_in
from staffel.storage.partial_copy import PIECE_BYTES
from staffel.supervise.agents.node_copies import NodeCopies

TOKEN = "t" * 32
SIZE = PIECE_BYTES + 1010


@pytest.fixture
def nodes(tmp_path):
    Path("project").mkdir()
    Path("project/big").write_bytes(os.urandom(1 << 20) * (PIECE_BYTES >> 20) + os.urandom(10))
    Path("project/small").write_bytes(os.urandom(1000))
    Copier(tmp_path / "scratch", items_in(Path("project")), fsync=False).run()
    write_json(Path("listing"), [dataclasses.asdict(item) for item in items_in(tmp_path / "scratch")])
    copies = [NodeCopies(TOKEN, 10) for _ in range(3)]
    yield copies
    for each in copies:
        each.leave()


def fill(nodes):
    lenders = [("127.0.0.1", each.prepare("listing", f"disk{n}/copies")["port"]) for n, each in enumerate(nodes)]
    for place, each in reversed(list(enumerate(nodes))):
        each.fill(lenders[:place][::-1], str(Path("scratch").absolute()))
    wait_for(lambda: all("has_ended" in each.state() for each in nodes))
    states = [each.state() for each in nodes]
    for each in nodes:
        each.end()
    return states


def rot(path):
    before = path.stat()
    path.write_bytes(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def is_whole(node):
    return all(Path(f"disk{node}/copies", it.name).read_bytes() == it.read_bytes() for it in Path("project").iterdir())


def test_scratch_is_read_once_and_a_lender_with_a_rotten_copy_is_passed_over(nodes):
    assert [state["shared_bytes"] for state in fill(nodes)] == [SIZE, 0, 0]
    rot(Path("disk1/copies/small"))
    Path("disk2/copies/small").unlink()
    assert [(state["copied_bytes"], state["shared_bytes"]) for state in fill(nodes)] == [(0, 0), (0, 0), (1000, 0)]
    assert is_whole(0)
    assert is_whole(2)


def test_damage_on_scratch_reaches_no_node(nodes):
    rot(Path("scratch/small"))
    assert all(state["damaged"].endswith("scratch/small") for state in fill(nodes))
    assert not list(Path().glob("disk*/copies/small"))


def test_only_the_jobs_token_gets_a_piece(nodes):
    fill(nodes[:1])
    port = nodes[0].prepare("listing", "disk0/copies")["port"]
    for token, size in ((b"x" * 32, 0), (TOKEN.encode(), 1004)):
        with socket.create_connection(("127.0.0.1", port)) as line:
            line.sendall(struct.pack("<32sII", token, 1, 0))
            assert len(line.makefile("rb").read()) == size


def test_the_last_job_to_leave_a_node_clears_its_disk(nodes):
    fill(nodes[:1])
    assert nodes[1].prepare("listing", "disk0/copies")["missing_bytes"] == 0
    nodes[0].leave()
    assert is_whole(0)
    nodes[1].leave()
    assert not Path("disk0/copies").exists()
