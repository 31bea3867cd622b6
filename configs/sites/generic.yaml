# Any Slurm cluster without a profile of its own. `staffel site detect` writes a better one.
source: scontrol, at each submit
scratch: .

# These stand in where Slurm does not answer, as in a dry run elsewhere. The host memory is then unknown.
node:
  cores: 32
  gpus: 4
