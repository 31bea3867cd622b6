"""Pinning that is derived from a node's hardware. /sys is a stand-in, except on the test cluster."""

import dataclasses
import json
from pathlib import Path

import pytest
from support import staffel_json, sysfs

from staffel.cluster.sites.affinity import derive_affinities
from staffel.cluster.sites.new_profile import profile_text
from staffel.cluster.sites.topology import Topology, read_topology
from staffel.spec.loading.scontrol import SlurmPartition


def detected(root, make, queue):
    node = read_topology(make(root / "sys"), root / "sys", lambda interface: interface != "ib")
    node = Topology.from_json(json.loads(json.dumps(dataclasses.asdict(node))))
    Path("found.yaml").write_text(profile_text("found", [queue], queue, node, [48, 48, 24]))
    return staffel_json("site", "show", "found.yaml")


def table(site):
    return [(slot["gpu"], slot["cores"], slot["numa"], slot["nic"]) for slot in site["node"]["pinning"]]


def test_detection_reproduces_jscs_table(tmp_path):
    site = detected(tmp_path, sysfs.juwels_booster, SlurmPartition("booster", True, 384, "1-00:00:00", 48, 4, None))
    assert table(site) == [
        (0, "12-23", "2-3", "mlx5_0"),
        (1, "0-11", "0-1", "mlx5_1"),
        (2, "36-47", "6-7", "mlx5_2"),
        (3, "24-35", "4-5", "mlx5_3"),
    ]
    assert site["node"]["driver"] == 570
    bundled = staffel_json("site", "show", "juwels-booster")
    assert table(site) == table(bundled)
    for key in ("fabric", "gigabits", "interface", "switch_nodes"):
        assert site["network"][key] == bundled["network"][key]


def test_detection_reproduces_lumis_table(tmp_path):
    site = detected(tmp_path, sysfs.lumi_g, SlurmPartition("standard-g", True, 1024, "2-00:00:00", 56, 8, "mi250"))
    published = ["49-55", "57-63", "17-23", "25-31", "1-7", "9-15", "33-39", "41-47"]
    assert [cores for _, cores, _, _ in table(site)] == published
    assert table(site) == table(staffel_json("site", "show", "lumi-g"))
    assert (site["node"]["gpu_vendor"], site["network"]["fabric"], site["network"]["interface"]) == (
        "amd",
        "slingshot",
        "hsn0",
    )
    assert "0,8,16,24,32,40,48,56 are reserved" in Path("found.yaml").read_text()


@pytest.mark.parametrize(
    ("domains_of_gpus", "adapters", "nics"),
    [
        ([0, 0, 0, 0], [("a", 0), ("b", 1), ("c", 2), ("d", 3)], "abcd"),
        ([0, 0, 1, 1], [("b", 0), ("a", 3)], "bbaa"),
        ([-1] * 4, [], [None] * 4),
    ],
    ids=["all-on-one-domain", "shared-adapters", "silent-firmware"],
)
def test_every_core_goes_to_one_rank_on_odd_nodes_too(tmp_path, domains_of_gpus, adapters, nics):
    gpus = [(f"1{gpu}", numa) for gpu, numa in enumerate(domains_of_gpus)]
    allowed = sysfs.node(tmp_path, domains=2, cores=32, sockets=1, gpus=gpus, adapters=adapters)
    shares = derive_affinities(read_topology(allowed, tmp_path), 4, on_gpus=True)
    assert [share.cores for share in shares] == [list(range(8 * rank, 8 * rank + 8)) for rank in range(4)]
    assert [share.nic for share in shares] == list(nics)
