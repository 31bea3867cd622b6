import dataclasses
from types import SimpleNamespace

import pytest
from support import ROOT

from staffel.spec.findings import Findings
from staffel.spec.loading.load import load_spec
from staffel.supervise.agents.placement import arrange
from staffel.workloads.megatron.job import MegatronWorkload


@pytest.mark.parametrize(("tensor", "context", "pipeline"), [(2, 1, 2), (2, 4, 2), (2, 1, 4), (2, 4, 1)])
def test_megatrons_groups_stay_under_one_switch_and_the_spares_are_the_odd_ones(tensor, context, pipeline):
    from megatron.core.parallel_state import RankGenerator

    sizes = (f"parallel.tensor={tensor}", f"parallel.context={context}", f"parallel.pipeline={pipeline}")
    spec, _ = load_spec(ROOT / "configs/teuken7b.yaml", ["job.nodes=24", *sizes], Findings(dry_run=True))
    switches = {f"{cell}{node}": cell for cell, size in {"a": 9, "b": 12, "c": 5}.items() for node in range(size)}
    workload = MegatronWorkload(SimpleNamespace(read=lambda _name: dataclasses.asdict(spec)))
    nodes = arrange(list(switches), 24, switches, spec, workload.replica_layout)
    assert len(set(nodes)) == 24
    groups = RankGenerator(tp=tensor, ep=1, dp=spec.data_parallel, pp=pipeline, cp=context, order="tp-cp-ep-dp-pp")
    for ranks in groups.get_ranks("tp-cp-pp"):
        assert len({switches[nodes[rank // 4]] for rank in ranks}) == 1


def test_an_expert_group_that_spans_nodes_stays_under_one_switch():
    sizes = ("parallel.tensor=1", "parallel.pipeline=1", "parallel.expert=16")
    spec, _ = load_spec(ROOT / "configs/teuken7b.yaml", ["job.nodes=24", *sizes], Findings(dry_run=True))
    switches = {f"{cell}{node}": cell for cell, size in {"a": 9, "b": 12, "c": 5}.items() for node in range(size)}
    workload = MegatronWorkload(SimpleNamespace(read=lambda _name: dataclasses.asdict(spec)))
    nodes = arrange(list(switches), 24, switches, spec, workload.replica_layout)
    assert [len({switches[node] for node in nodes[first : first + 4]}) for first in range(0, 24, 4)] == [1] * 6
