"""Says what a job may expect of its site's network."""

from staffel.spec.schema.trainer import Spec

TCP_REMEDY = (
    "The image needs libibverbs and its drivers, or on Slingshot the OFI plugin. "
    "env.NCCL_DEBUG=INFO shows what NCCL looked for."
)


def needs_fast_network(spec: Spec) -> bool:
    """Return whether it is an error for NCCL to fall back to TCP. CPU jobs use gloo, which has only TCP."""
    is_fast = spec.site.fabric in ("infiniband", "slingshot")
    return is_fast and spec.on_gpus and spec.job.nodes > 1 and "fast-network" not in spec.job.skip_checks
