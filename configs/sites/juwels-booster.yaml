# JUWELS Booster at Jülich Supercomputing Centre. Staffel has not run on the real machine.
source: JSC's JUWELS documentation and OpenGPT-X's job scripts, as of December 2026

detect:
  variables: {SYSTEMNAME: juwelsbooster}
  cluster_name: juwelsbooster

# `jutil env activate -p PROJECT` sets SCRATCH. It is shared by the project, and purged after 90 days.
scratch: $SCRATCH/$USER
needs_account: true
needs_image: true
nodes_have_internet: false
node_failure_kills_job: true   # JSC runs ParaStation's psslurm, which ignores --no-kill (psmgmt, nodeDownAlloc)

node:
  cores: 48
  gpus: 4
  gpu_model: A100-40GB
  memory_gib: 476       # 512 GB
  # The GPUs sit on NUMA domains 3, 1, 7 and 5. Each rank also takes the neighbouring domain, which has none.
  pinning:
    - {gpu: 0, cores: 12-23, numa: 2-3, nic: mlx5_0}
    - {gpu: 1, cores: 0-11, numa: 0-1, nic: mlx5_1}
    - {gpu: 2, cores: 36-47, numa: 6-7, nic: mlx5_2}
    - {gpu: 3, cores: 24-35, numa: 4-5, nic: mlx5_3}

partitions:
  develbooster: {max_nodes: 4, max_time: 2h}
  booster: {max_nodes: 384, max_time: 24h}   # some sources say 256; sbatch --test-only has the last word
  largebooster: {max_time: 24h}

file_systems:
  scratch: {path: /p/scratch, purge_days: 90, note: "Empty directories go after 3 days. /p/project1 is backed up."}
  project: {path: /p/project1}

network:
  fabric: infiniband
  gigabits: 800
  switch_nodes: 48
  interface: ib0
  host_suffix: i        # the InfiniBand name; by the plain one, cells cannot reach each other
  silence: 150s         # longer than the flaps that NCCL_IB_TIMEOUT rides out

env:
  CUDA_VISIBLE_DEVICES: {value: "0,1,2,3", why: "Every rank sees all GPUs, or NCCL cannot use NVLink."}
  NCCL_IB_TIMEOUT: {value: 22, why: "Links flap. With 7 retries, this rides out two minutes."}
  NCCL_IB_RETRY_CNT: {value: 7, why: The most that InfiniBand allows.}
  UCX_RC_TIMEOUT: {value: 4s, why: The same patience for UCX.}

defaults:
  job:
    partition: booster
    sbatch: {mem: null}   # the Teuken job asked for none, and had the whole node
