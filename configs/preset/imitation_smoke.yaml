# @package _global_
experiment:
  learning_rates: [1e-2]
  l2_penalties: [1e-3, 1e-1]
  steps: 10
