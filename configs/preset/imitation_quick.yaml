# @package _global_
experiment:
  learning_rates: [1e-2]
  l2_penalties: [1e-6, 1e-4, 3e-3]
  steps: 2500
