# @package _global_
experiment:
  steps: 12
  epoch_steps: 6
  batch_size: 16
  learning_rate: 1e-3
  buffer_size: 128
  log_every: 4
evaluation:
  split: validation
  samples: 80
  steps: 8
  copy_samples: 16
  snapshot_samples: 80
  likelihood_chains: 4
  likelihood_levels: 5
