# This machine, without Slurm. Its cores, memory and GPUs are counted at submit.
scheduler: local
has_run: true
scratch: .
