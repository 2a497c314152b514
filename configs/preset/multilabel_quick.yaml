# @package _global_
# Chosen on validation rows.
experiment:
  learning_rates: [3e-3, 1e-2, 3e-2]
  l2_penalties: [3e-3, 3e-2, 1e-1]
  steps: 200
