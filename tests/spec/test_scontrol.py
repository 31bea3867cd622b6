"""The lines here have the shapes that Slurm's source prints, from 22.05 to 26.05."""

import os
from pathlib import Path

import pytest
from support.specs import load

from staffel.spec.loading import scontrol, this_machine

NODE = "NodeName=n1 CoresPerSocket=32 CPUEfctv=112 CPUTot=128 Gres={} OS=Linux 5 Sockets=2 Comment=a Gres=b\nand=more"
PARTITION = "PartitionName=p AllocNodes=ALL Default=YES MaxNodes=UNLIMITED MaxTime=UNLIMITED Nodes=n[1-2] State=UP"


@pytest.fixture
def slurm(monkeypatch, tmp_path):
    for name in ("scontrol", "sbatch"):
        Path(name).write_text('#!/bin/sh\necho "$3" >> asked\ncut -c "1-${SLURM_TOPO_LEN:-999}" "$3"\n')
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(this_machine, "host_names", lambda: [])
    Path("partitions").write_text(PARTITION)
    scontrol.list_partitions.cache_clear()
    yield
    scontrol.list_partitions.cache_clear()


@pytest.mark.parametrize(
    ("gres", "gpus", "model"),
    [
        ("(null)", 0, None),
        ("gpu:4(S:0,1)", 4, None),
        ("gpumem:no_consume:80G,gpu:a100:2(S:0),gpu:a100_80gb:2(S:1),shard:gpu:16", 4, "a100"),
        ("gpu:h100:no_consume:8", 8, "h100"),
        ("gpu:no_consume:8", 8, None),
    ],
)
def test_a_nodes_gpus_are_counted_in_every_form(slurm, gres, gpus, model):
    Path("nodes").write_text(NODE.format(gres))
    assert scontrol.list_partitions() == [scontrol.SlurmPartition("p", True, 1, None, 56, gpus, model)]


@pytest.mark.parametrize(
    ("node", "partition", "gib"),
    [
        ("RealMemory=494000", "MaxMemPerNode=UNLIMITED", 482),
        ("RealMemory=524288 MemSpecLimit=32768", "MaxMemPerNode=UNLIMITED", 480),
        ("RealMemory=524288", "MaxMemPerNode=262144", 256),
        ("RealMemory=524288", "MaxMemPerCPU=2048", 224),
        ("RealMemory=1", "MaxMemPerNode=UNLIMITED", None),
    ],
)
def test_the_host_memory_is_what_slurm_lets_a_job_have(slurm, node, partition, gib):
    Path("nodes").write_text(NODE.format(f"gpu:4 {node}"))
    Path("partitions").write_text(f"{PARTITION} {partition}")
    assert load().site.node.memory_gib == gib


def test_an_unknown_cluster_is_asked_once(slurm):
    Path("nodes").write_text(NODE.format("gpu:4"))
    assert load().site.name == "generic"
    assert Path("asked").read_text().split() == ["nodes", "partitions"]


def test_switches_are_counted_whole_and_one_may_have_no_nodes(slurm, monkeypatch):
    monkeypatch.setenv("SLURM_TOPO_LEN", "45")
    switches = ("s0 Level=0 LinkSpeed=1 Nodes=n[1-3,5-9]", "s1 Level=0 LinkSpeed=1", "top Level=1 Nodes=n[1-9]")
    Path("topology").write_text("".join(f"SwitchName={each}\n" for each in switches))
    assert scontrol.switch_sizes() == [8]


def test_the_clusters_name_is_read_as_slurm_reads_it(monkeypatch):
    Path("slurm.conf").write_text('ClusterName=linux\n#ClusterName=old\n clustername = "Hawk" # ours\n')
    monkeypatch.setenv("SLURM_CONF", "slurm.conf")
    assert this_machine.cluster_name() == "hawk"
