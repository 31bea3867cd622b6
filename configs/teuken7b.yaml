# Teuken-7B as OpenGPT-X trained it on JUWELS Booster: 512 A100s, 4T tokens.
# Source: examples/7B_EU24_juwels_part_3_fw_after3T.sbatch in github.com/OpenGPTX/Megatron-LM, a late phase of the
# run, and the model card. What is marked "ours" is in neither.
#
# `staffel site setup` stores your account, image and data.root. Put your corpus below.
extends: models/teuken7b
name: teuken7b
fallback_site: juwels-booster   # on another known cluster, that one is used

parallel:
  tensor: 2
  pipeline: 2
  split: balanced       # ours: 18 and 14 layers, since the output layer costs as much as four. The run had 16 and 16.
  sequence: true
  recompute: none       # ours: the run had `selective`, which saves no memory with fused attention

train:
  tokens: 4T
  global_batch: 1024
  micro_batch: 1
  precision: bf16
  seed: 42

optim:
  lr: 3e-4              # ours: the late phase ran from 3e-5 to 1.5e-5, and the first is unpublished
  min_lr: 3e-5          # ours
  warmup_steps: 10_000  # ours
  schedule: cosine
  weight_decay: 0.1
  betas: [0.9, 0.95]
  eps: 1e-8
  clip: 1.0

data:
  # To train on copies on scratch, add `stage: scratch`.
  # Ours: an example to replace. Each path is a directory of Megatron .bin/.idx files under data.root.
  sets:
    - {name: english, path: english, weight: 0.4}
    - {name: european, path: european, weight: 0.5}
    - {name: code, path: code, weight: 0.1}

validation:
  every_steps: 450
  batches: 2            # ours: for each set. The run took 5 of its whole blend.
  split: 990,5,5

job:
  nodes: 128            # in the longest jobs that the site allows: 24 hours on JUWELS

checkpoint:
  # Ours: with no interval, saves follow the failure rate and their cost. The run had `every_steps: 225`.
  keep_last: 3          # ours: each takes about 100 GB
  keep_every: 22_500    # ours
