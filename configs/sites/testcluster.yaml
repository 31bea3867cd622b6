# The private Slurm that `slurm/testcluster up` starts. Its GPUs are dummies, so the ranks train on the CPU.
has_run: true

detect:
  cluster_name: testcluster

scratch: .

node:
  cores: 2
  # Out of rank order, as on real nodes, so that Slurm's default binding cannot pass for ours.
  pinning:
    - {cores: 1}
    - {cores: 0}

cpu_jobs: {cores: 2}

partitions:
  batch: {max_nodes: 4, max_time: 24h}

network:
  interface: eth0
  silence: 6s           # less than this cluster's Slurm takes to notice a dead node

defaults:
  job:
    partition: batch
