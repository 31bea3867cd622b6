# JUPITER Booster at Jülich Supercomputing Centre. Staffel has not run on the real machine.
source: JSC's documentation and multi-GPU tutorial, OpenEuroLLM's job scripts and users' notes, as of December 2026

detect:
  variables: {SYSTEMNAME: jupiter}
  host: jpbl-s*

# `jutil env activate -p PROJECT` sets SCRATCH. It is shared by the project.
scratch: $SCRATCH/$USER
needs_account: true
needs_image: true       # built for aarch64; only members of the group `container` may run Apptainer
node_failure_kills_job: true   # JSC runs ParaStation's psslurm, which ignores --no-kill (psmgmt, nodeDownAlloc)

node:
  cores: 288
  gpus: 4
  gpu_model: GH200-96GB
  # A job has the whole node: 4 x 120 GB of LPDDR5X, by JSC's "Configuration" page. Not checked against sinfo.
  memory_gib: 447

partitions:
  booster: {max_time: 12h}   # from users' notes; a QOS enforces it, so sinfo shows no limit
  largebooster: {}

file_systems:
  scratch: {path: /e/scratch}
  flash: {path: /e/fscratch}
  project: {path: /e/project1}
  just: {path: /p, on_nodes: false, note: "Compute nodes mount only /e. Copy the files there on a login node."}

network:
  fabric: infiniband
  gigabits: 800
  switch_nodes: 240
  interface: ib0

env:
  CUDA_VISIBLE_DEVICES: {value: "0,1,2,3", why: "Every rank sees all GPUs, or NCCL cannot use NVLink."}

defaults:
  job:
    partition: booster
    sbatch: {mem: null}   # OpenEuroLLM's jobs ask for none, and have the whole node
