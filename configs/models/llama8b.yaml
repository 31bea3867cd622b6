# Llama 3.1 8B: 8,030,261,248 parameters.
# Source: config.json of meta-llama/Llama-3.1-8B.
model:
  layers: 32
  hidden: 4096
  ffn: 14336
  heads: 32
  query_groups: 8
  vocab: 128256
  seq: 8192
  activation: swiglu
  tied: false
  rope_base: 500000
  rope_scaling: {factor: 8, low_freq_factor: 1, high_freq_factor: 4, original_seq: 8192}
  norm_eps: 1e-5
