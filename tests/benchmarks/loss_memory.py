"""The loss's peak memory for Teuken-7B at full size, traced on the meta device: python -m benchmarks.loss_memory"""

from support.forking import in_own_process
from support.memory_trace import traced_loss_bytes
from support.planning import load_plan_spec

ONE_RANK = "model.layers=1 parallel.pipeline=1 parallel.tensor=1 parallel.overlap=false train.kernels=torch"
STOCK = "train.chunked_loss=false megatron.gradient_accumulation_fusion=false"


def peaks_gib():
    return [in_own_process(traced_loss_bytes, load_plan_spec(f"{ONE_RANK} {each}")) / 2**30 for each in ("", STOCK)]


def main():
    ours, theirs = peaks_gib()
    print(f"{ours:.2f} GiB against megatron-core's {theirs:.2f}: {ours / theirs:.2f} of it")


if __name__ == "__main__":
    main()
