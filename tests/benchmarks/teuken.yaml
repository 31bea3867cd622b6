# Teuken's model on one rank of this machine, for measuring its step. support/local_job.py writes the tokens.
extends: models/teuken7b
site: local

train:
  steps: 1000           # never reached: the run is killed once it has been measured
  global_batch: 8
  micro_batch: 1
  precision: bf16

data:
  sets:
    - {name: zipf, path: "zipf-${model.vocab}"}

validation: {every_steps: 0, split: 0}
checkpoint: {every_steps: 0}
job: {ranks_per_node: 1, retries: 0}
