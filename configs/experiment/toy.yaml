# @package _global_
# The Swiss roll with a network that trains in seconds, for sweeps.
defaults:
  - swiss_roll
  - override /energy: small_mlp

experiment:
  name: toy
  steps: ${by_budget:3000,{quick:700,smoke:8}}
  learning_rate: 1e-2
