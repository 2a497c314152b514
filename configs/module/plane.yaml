# @package _global_
# The paper gives the network and the kind of sampler and loss. The rest was chosen on validation points at β = 0.
experiment:
  _target_: ebmlab.experiments.PlaneDensity
  steps: ${by_budget:3000,{quick:1000,smoke:8}}
  batch_size: 128
  learning_rate: 2e-3
  cooldown: 0.5  # the learning rate falls to zero over this final share of the steps
  adam_betas: [0.5, 0.99]
  clip_norm: null
  buffer_size: 1000
  restart_rate: 0.05  # the share of chains that start afresh
  chains_from: 0.0  # with loss=multiscale, chains start after this share of the steps
  weight_averaging: 0.0
  spectral_norm: false  # true holds each layer's largest singular value at 1; or give another value
  placebo: false  # true moves each initial weight by one ulp, to show what rounding alone does
  feature_layer: null  # the layer whose input is regularised; by default the last linear layer
  log_every: ${by_budget:50,{smoke:4}}

# If you change one of these, the run is scored again but not trained again.
evaluation:
  split: test  # or validation, for tuning
  grid: ${by_budget:200,{smoke:40}}  # cells along each side of the grid that integrates the density
  # These three set the kernel density estimates that the Jensen-Shannon distance compares.
  samples: 5000
  bandwidth: 0.15
  kde_grid: 80
  chain_rounds: 0  # if set, also scores fresh chains, after this many calls of the run's sampler
  ais_levels: 0  # if set, also estimates the likelihood by annealed importance sampling, beside the exact one
  ais_chains: 1024
