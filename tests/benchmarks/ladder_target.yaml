# The target of benchmarks/ladder.py, which gives it its text. It reads less than one epoch.
site: local
model: {layers: 4, hidden: 96, ffn: 256, heads: 4, vocab: 1024, seq: 64, init_std: 0.05}
train: {tokens: 1.5M, global_batch: 16, micro_batch: 16, precision: fp32}
optim: {lr: 3e-3, min_lr: 0, warmup_share: 0.05, schedule: wsd, cooldown_share: 0.2}
validation: {every_steps: 500, samples: 1024, split: 0.05}
checkpoint: {every_steps: 0}
job: {ranks_per_node: 1}
