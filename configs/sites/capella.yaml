# Capella at TU Dresden's ZIH. Staffel has not run on the real machine.
source: ZIH's HPC compendium and OpenThoughts' job settings, as of December 2026

detect:
  host: "*.capella.hpc.tu-dresden.de"   # the login nodes are also c1 and c2

# No variable names a scratch directory. Make a workspace with `ws_allocate -F cat`, and set `site.scratch` to its path.
needs_scratch: true
needs_image: true

node:
  cores: 56             # of 64: the file system cat keeps 6-7, 14-15, 46-47 and 62-63
  gpus: 4
  gpu_model: H100-94GB
  memory_gib: 750       # what the job asks Slurm for, below

partitions:
  capella:
    max_time: 168h
    qos:
      normal: {max_nodes: 71, max_time: 168h}   # 284 GPUs for all of a user's jobs together

# A workspace expires as a whole, however new its files are.
file_systems:
  cat: {path: /data/cat, purge_days: 30, note: "The workspace expires. `ws_extend` renews it twice."}
  horse: {path: /data/horse, purge_days: 100, note: "The workspace expires. ZIH wants jobs on /data/cat instead."}
  walrus: {path: /data/walrus, purge_days: 365, note: "The workspace expires. `ws_extend` renews it twice."}

network:
  fabric: infiniband
  gigabits: 800

defaults:
  job:
    partition: capella
    time: 24h             # longer jobs may use only a part of the machine
    sbatch: {mem: 750G}   # as in ZIH's example; the default is 300 MB a core
  container:
    runtime: singularity
