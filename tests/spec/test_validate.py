import re

import pytest
from support import ROOT

from staffel.models.training_rules import validate
from staffel.spec.findings import Findings
from staffel.spec.loading.load import load_spec

READY = ("job.account=a", "container.image=/i.sif", "run_dir=/r")


def check(*overrides):
    findings = Findings()
    validate(load_spec(ROOT / "configs/teuken7b.yaml", overrides, findings)[0], findings)
    return findings


def test_the_teuken_recipe_is_sound():
    findings = check(*READY)
    assert findings.errors == findings.warnings == []


def test_juwels_asks_for_an_account_and_an_image_and_says_where_to_put_them():
    found = check("run_dir=/r").errors
    assert [("job.account" in line, "container.image" in line) for line in found] == [(True, False), (False, True)]
    assert all("staffel/config.yaml" in line for line in found)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("parallel.tensor=4", "does not divide model.query_groups=2. Use 1 or 2"),
        ("model.query_groups=6", "does not divide model.heads=32"),
        ("model.hidden=4100", "does not divide model.hidden"),
        ("model.head_dim=7", "even width"),
        ("model.layers=33 parallel.split=even", "Use 1, 3, 11 or 33, or parallel.split=balanced"),
        ("parallel.virtual_pipeline=3", "among 2 stages. Use 1, 2, 4, 8 or 16"),
        ("parallel.tensor_overlap=true train.kernels=torch", "needs Transformer Engine"),
        ("parallel.split=[18,15]", "add up to 32"),
        ("parallel.virtual_pipeline=3", r"Use 1, 2, 4, 8 or 16"),
        ("parallel.virtual_pipeline=2 parallel.pipeline=1", "needs a pipeline"),
        ("parallel.virtual_pipeline=2 train.global_batch=384", "Use train.global_batch=256 or 512"),
        ("parallel.context=2 model.seq=4098", "multiple of 4.*Use 4096 or 4100"),
        ("parallel.context=2 job.nodes=3", "Use job.nodes=2 or 4"),
        ("job.nodes=100", "not a multiple of 100.*Use 1000 or 1100"),
        ("job.nodes=512", "at most 384, or job.partition=largebooster"),
        ("job.time=25h", "at most 24:00:00"),
        ("job.time=0", "at most 24:00:00"),
        ("job.ranks_per_node=8", "more than the 4 GPUs"),
        ("site=local parallel.tensor=1 parallel.pipeline=1", "needs a cluster"),
        ("train.precision=fp8", "A100-40GB has no fp8"),
        ("site=testcluster job.nodes=4 train.kernels=transformer_engine", "needs GPUs"),
        ("optim.min_lr=1", "above optim.lr"),
        ("optim.betas=0.9", "two numbers"),
        ("optim.schedule=wsd optim.cooldown_steps=950000", "reaches into the warm-up"),
        ("data.sets.code.weight=null", "code has no weight"),
        ("data.sets.code.name=english", "two datasets are called english"),
        ("validation.split=1", "leaves nothing to train on"),
        ("job.sbatch.gpus-per-task=1", "breaks NCCL"),
        ("job.sbatch.gpu-b=closest", "breaks NCCL"),
        ("job.sbatch.time=5", "Use job.time"),
        ("job.sbatch.exclusive=false", "Use site.node.exclusive"),
        ("job.sbatch.N=5", "long name"),
        ("job.sbatch.comment=a\nb", "line break"),
        ("job.exclude=n[1-", "not a host list"),
        ("run_dir=/a:b", "colon"),
        ("name=a/b", "cannot name a directory"),
        ("env.A-B=1", "not a variable's name"),
        ("env.MASTER_PORT=1", "set by Staffel"),
        ("env.UID=1", "variable of bash's"),
        ("site.cpu_jobs.sbatch.comment=a\nb", "line break"),
        ("site.network.interface=^lo,docker", "Gloo needs one real name"),
        ("site.node.pinning.0.cores=0-11", "one core to two ranks"),
        ("site.node.pinning.0.gpu=1", "each of the node's 4 GPUs once"),
        ("megatron.qk_layernrom=true", "Did you mean qk_layernorm"),
        ("megatron.num_layers=3", "Use model.layers"),
        ("megatron.qk_layernorm=3", "takes a bool"),
        ("megatron.fp8_recipe=delayed", "Use tensorwise"),
    ],
)
def test_each_mistake_gets_one_error_with_its_remedy(overrides, message):
    (found,) = check(*READY, *overrides.split(" ")).errors
    assert re.search(message, found), found


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("env.NCCL_IB_TIMEOUT=50", "hangs the job for ever"),
        ("env.NCCL_IB_RETRY_CNT=10", "0 to 7"),
        ("job.ranks_per_node=2", "paid for and idle"),
        ("job.spare_nodes=2", "a node's death kills the whole job at juwels-booster"),
        ("job.partition=boster", "Did you mean booster"),
        ("train.steps=100", "leaves no decay"),
        ("megatron.apply_residual_connection_post_layernorm=true", "has no effect"),
    ],
)
def test_what_is_doubtful_gets_a_warning(overrides, message):
    findings = check(*READY, overrides)
    assert findings.errors == []
    assert message in findings.warnings[0]
