"""Agents' copiers as threads of one process, on loopback, each with a directory for its disk."""

import dataclasses
import os
import socket
import struct
from pathlib import Path

import pytest
from support import wait_for

from staffel.storage.copier import Copier, list_source_files
from staffel.storage.partial_copy import PIECE_BYTES
from staffel.supervise.agents.node_copies import NodeCopies
from staffel.system.atomic import write_json

TOKEN = "t" * 32
SIZE = PIECE_BYTES + 1010


@pytest.fixture
def nodes(tmp_path):
    Path("project").mkdir()
    Path("project/big").write_bytes(os.urandom(1 << 20) * (PIECE_BYTES >> 20) + os.urandom(10))
    Path("project/small").write_bytes(os.urandom(1000))
    Copier(tmp_path / "scratch", list_source_files(Path("project")), fsync=False).run()
    write_json(Path("listing"), [dataclasses.asdict(item) for item in list_source_files(tmp_path / "scratch")])
    copies = [NodeCopies(TOKEN, 10) for _ in range(3)]
    yield copies
    for node in copies:
        node.leave()


def fill_disks(nodes):
    peers = [("127.0.0.1", node.prepare_disk("listing", f"disk{n}/copies")["port"]) for n, node in enumerate(nodes)]
    for position, node in reversed(list(enumerate(nodes))):
        node.copy_to_disk(peers[:position][::-1], str(Path("scratch").absolute()))
    wait_for(lambda: all(node.status()["has_ended"] for node in nodes))
    statuses = [node.status() for node in nodes]
    for node in nodes:
        node.stop()
    return statuses


def damage_silently(path):
    before = path.stat()
    path.write_bytes(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def is_whole(node):
    disk = Path(f"disk{node}/copies")
    return all((disk / file.name).read_bytes() == file.read_bytes() for file in Path("project").iterdir())


@pytest.mark.slow
def test_scratch_is_read_once_and_a_peer_with_a_damaged_copy_is_passed_over(nodes):
    assert [status["scratch_bytes"] for status in fill_disks(nodes)] == [SIZE, 0, 0]
    damage_silently(Path("disk1/copies/small"))
    Path("disk2/copies/small").unlink()
    counts = [(status["copied_bytes"], status["scratch_bytes"]) for status in fill_disks(nodes)]
    assert counts == [(0, 0), (0, 0), (1000, 0)]
    assert is_whole(0)
    assert is_whole(2)


def test_damage_on_scratch_reaches_no_node(nodes):
    damage_silently(Path("scratch/small"))
    assert all(status["damaged_path"].endswith("scratch/small") for status in fill_disks(nodes))
    assert not list(Path().glob("disk*/copies/small"))


def test_only_the_jobs_token_gets_a_piece(nodes):
    fill_disks(nodes[:1])
    port = nodes[0].prepare_disk("listing", "disk0/copies")["port"]
    for token, size in ((b"x" * 32, 0), (TOKEN.encode(), 1004)):
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(struct.pack("<32sII", token, 1, 0))
            assert len(connection.makefile("rb").read()) == size


def test_the_last_job_to_leave_a_node_clears_its_disk(nodes):
    fill_disks(nodes[:1])
    assert nodes[1].prepare_disk("listing", "disk0/copies")["missing_bytes"] == 0
    nodes[0].leave()
    assert is_whole(0)
    nodes[1].leave()
    assert not Path("disk0/copies").exists()
