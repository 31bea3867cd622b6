"""Shrinks a spec to the short job of `staffel check`. Width, data, image, precision and kernels stay."""

import math

from staffel.spec.findings import Findings
from staffel.spec.loading.load import load_site
from staffel.spec.notation import parse_seconds
from staffel.spec.schema.trainer import Spec

_LONGEST = "00:20:00"


def trial_overrides(spec: Spec, most_nodes: int, *, has_hidden_data: bool = False) -> list[str]:
    nodes = min(spec.job.nodes, most_nodes)
    ranks = nodes * spec.job.ranks_per_node
    tensor = math.gcd(spec.parallel.tensor, ranks)
    pipeline = math.gcd(spec.parallel.pipeline, ranks // tensor)
    context = math.gcd(spec.parallel.context, ranks // tensor // pipeline)
    chunks = min(2, spec.parallel.virtual_pipeline) if pipeline > 1 else 1
    replicas = ranks // (tensor * pipeline * context)
    values = {
        "name": f"{spec.name}-check".replace("$", "\\$"),
        "model.layers": 2 * pipeline,
        # The two kernel sets draw different masks.
        "model.dropout": 0,
        "parallel": f"{{tensor: {tensor}, pipeline: {pipeline}, context: {context}, virtual_pipeline: {chunks}}}",
        "parallel.split": "even",
        "parallel.tensor_overlap": "null"
        if tensor == 1 or spec.parallel.tensor_overlap is None
        else spec.parallel.tensor_overlap,
        "train.global_batch": 2 * pipeline * replicas * spec.train.micro_batch,
        "train.batch_ramp": "{start: null, increment: null, tokens: null}",
        "train.steps": 6,
        # At the real warm-up's rates, a lost optimizer state would not show.
        "optim": "{schedule: constant, warmup_steps: 4, decay_steps: 6, cooldown_steps: null, decay_start: null, "
        "rewarm_start: null, rewarm_steps: null, rewarm_from: null, earlier: []}",
        "validation.batches": 1,
        # The save at step 2 makes the index, and the one at step 4 reuses it. Both are loaded again.
        "checkpoint": "{every_steps: 2, keep_every: 0, keep_last: 3, every: null, keep_whole: null, "
        "export: false, after_export: null}",
        # A whole corpus would take longer to copy than the check has.
        "data.stage": "scratch" if has_hidden_data else "none",
        "job": f"{{nodes: {nodes}, spare_nodes: 0, successors: 0, retries: 0}}",
        "job.time": min(spec.job.time or _LONGEST, _LONGEST, key=parse_seconds),
        "job.sbatch.time-min": "null",
        "spikes.rollback": "false",
        "profile.tool": "null",
        "notify": "{mail: null, command: null}",
    }
    return [*(f"{key}={value}" for key, value in values.items()), *queue_overrides(spec, nodes)]


def queue_overrides(spec: Spec, nodes: int) -> list[str]:
    """Takes a job of fewer nodes than the spec's out of a partition or QOS for large ones."""
    partition, values = spec.site.partitions.get(spec.job.partition or ""), dict[str, object]()
    if partition and (qos := partition.qos.get(spec.job.qos or "")) and qos.min_nodes > nodes:
        values["job.qos"] = "null"
    # One without an upper limit is for large jobs.
    if partition and (partition.min_nodes > nodes or not partition.max_nodes):
        usual = load_site(spec.site.profile, [], Findings(dry_run=True)).job.partition
        values["job.partition"] = usual or spec.job.partition
    return [f"{key}={value}" for key, value in values.items()]
