# @package _global_
# This is our recipe for experiment=mnist. It was chosen on validation images. See docs/mnist.md.
defaults:
  - override /sampler: short_langevin

experiment:
  steps: ${by_budget:8000,{quick:2000,smoke:12}}
  batch_size: 32
  learning_rate: 1e-3
  restart_rate: 0.3
  weight_averaging: ${by_budget:0.997,{quick:0.99}}
  select: last
evaluation:
  steps: 36  # about the mean age of a training chain; longer chains drift towards ones
  step_size: 50
