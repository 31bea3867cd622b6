# Teuken at 1/16 of its width, on the CPU, with one core for each pipeline stage.
extends: teuken
site:
  node: {gpus: 0, cores: "${parallel.pipeline}"}

model: {hidden: 256, ffn: 840, heads: 8, vocab: 15680, seq: 256}
parallel: {pipeline: 1}
train: {precision: fp32, kernels: torch}
job: {ranks_per_node: "${parallel.pipeline}"}
