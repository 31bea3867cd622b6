import subprocess

import pytest
from support.cluster import SCRIPT, Cluster


@pytest.fixture(scope="session")
def can_have_a_cluster(cannot_run):
    check = subprocess.run([SCRIPT, "check"], capture_output=True, text=True)
    if check.returncode:
        cannot_run(check.stderr.strip())


@pytest.fixture(scope="module")
def cluster_shape():
    return "test"


@pytest.fixture(scope="module")
def _four_nodes(tmp_path_factory, can_have_a_cluster, cluster_shape):
    with Cluster(tmp_path_factory.mktemp("cluster")).started(cluster_shape) as cluster:
        yield cluster


@pytest.fixture
def cluster(_four_nodes, cluster_shape):
    yield _four_nodes
    _four_nodes.control("up", "--shape", cluster_shape)
    if jobs := _four_nodes.jobs():
        _four_nodes.run("scancel", *reversed(jobs))
    _four_nodes.await_idle()


@pytest.fixture(scope="module")
def booster(tmp_path_factory, can_have_a_cluster):
    with Cluster(tmp_path_factory.mktemp("booster")).started("booster") as cluster:
        yield cluster
