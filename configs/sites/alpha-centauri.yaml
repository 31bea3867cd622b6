# Alpha Centauri at TU Dresden's ZIH. Staffel has not run on the real machine.
source: ZIH's HPC compendium and OpenThoughts' job settings, as of December 2026

detect:
  host: "*.alpha.hpc.tu-dresden.de"   # login1 and login2 are aliases of i8001 and i8002

# No variable names a scratch directory. Make a workspace with `ws_allocate`, and set `site.scratch` to its path.
needs_scratch: true
needs_image: true

node:
  cores: 48
  gpus: 8
  gpu_model: A100-40GB
  memory_gib: 900       # what the job asks Slurm for, below
  disk: /tmp
  disk_gb: 3500

partitions:
  alpha:
    max_time: 168h
    qos:
      normal: {max_nodes: 20, max_time: 168h}   # 160 GPUs for all of a user's jobs together

# A workspace expires as a whole, however new its files are.
file_systems:
  quokka: {path: /data/quokka, purge_days: 30, note: "The workspace expires. `ws_extend` renews it twice."}
  horse: {path: /data/horse, purge_days: 100, note: "The workspace expires. `ws_extend` renews it ten times."}
  walrus: {path: /data/walrus, purge_days: 365, note: "The workspace expires. `ws_extend` renews it twice."}
  cat: {path: /data/cat, on_nodes: false, note: "Only Capella mounts it. Copy the files with `dtcp`."}

network:
  fabric: infiniband
  gigabits: 400

defaults:
  job:
    partition: alpha
    time: 24h             # longer jobs may use only a part of the machine
    sbatch: {mem: 900G}   # as in ZIH's example; the default is 300 MB a core
  container:
    runtime: singularity
