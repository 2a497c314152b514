# @package _global_
# recipe=fast, cut short. Chosen on the β = 0 row against validation images.
experiment:
  steps: 2000
  batch_size: 32
  learning_rate: 1e-3
  restart_rate: 0.3
  weight_averaging: 0.99
  select: last  # so short a run is still improving at its end
evaluation:
  samples: 1024
  steps: 36
  step_size: 50
