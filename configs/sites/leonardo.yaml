# Leonardo's Booster at CINECA. Staffel has not run on the real machine.
source: CINECA's Leonardo and storage documentation, OpenEuroLLM's job scripts and users' notes, as of December 2026

detect:
  variables: {HPC_SYSTEM: leonardo}
  host: "*.leonardo.local"

# Each user has their own.
scratch: $SCRATCH
needs_account: true
needs_image: true

node:
  cores: 32
  gpus: 4
  gpu_model: A100-64GB
  driver: 535           # a user saw 535.274.02 in June 2026, and ran a CUDA 13 image on it through cuda-compat
  memory_gib: 482       # Slurm offers 494,000 MB of the 512 GB, by users' job scripts

cpu_jobs: {partition: lrd_all_serial, cores: 4, time: 4h, sbatch: {mem: 16G}}

partitions:
  boost_usr_prod:
    qos:
      normal: {max_nodes: 64, max_time: 24h}
      boost_qos_bprod: {min_nodes: 65, max_nodes: 256, max_time: 24h}
      boost_qos_lprod: {max_nodes: 8, max_time: 96h}   # older sources say 3 nodes
      boost_qos_dbg: {max_nodes: 8, max_time: 30m}     # older sources say 2; a user may queue two such jobs

file_systems:
  scratch: {path: /leonardo_scratch/large, purge_days: 40, note: "Copy what must last to the project's /leonardo_work."}
  fast: {path: /leonardo_scratch/fast}
  work: {path: /leonardo_work}

network:
  fabric: infiniband
  gigabits: 400

defaults:
  job:
    partition: boost_usr_prod
  container:
    runtime: singularity
