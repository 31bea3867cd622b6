# A mixture of experts in the shape of Qwen3-30B-A3B, on 256 GH200s of JUPITER Booster.
# Qwen has not published its recipe, so the layout, the batch size and the optimizer's settings are ours.
#
# `staffel site setup` stores your account, image and data.root. Put your corpus below.
extends: models/qwen3-30b-a3b
name: qwen3-30b-a3b
fallback_site: jupiter-booster   # on another known cluster, that one is used: see `staffel plan qwen3-30b-a3b --search`

parallel:
  expert: 4             # one node, so the tokens reach their experts over NVLink
  pipeline: 4
  virtual_pipeline: 6
  recompute: none

train:
  tokens: 4T
  global_batch: 2048
  micro_batch: 2        # with 1, the host cannot start the experts' kernels as fast as the GPU ends them
  precision: bf16

optim:
  lr: 3e-4
  min_lr: 3e-5
  warmup_steps: 2000
  schedule: wsd

data:
  # An example to replace. Each path is a directory of Megatron .bin/.idx files under data.root.
  sets:
    - {name: web, path: web, weight: 0.85}
    - {name: code, path: code, weight: 0.15}

job:
  nodes: 64

checkpoint:
  keep_last: 3          # each takes about 430 GB
  keep_every: 50_000
