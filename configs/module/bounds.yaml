# @package _global_
# The paper has no such experiment, so every setting is our choice.
experiment:
  _target_: ebmlab.experiments.Bounds
  steps: ${by_budget:4000,{quick:400,smoke:5}}
  batch_size: 128  # or the whole training set, if that is smaller
  learning_rate: 0.05  # Adam's initial rate, which falls linearly to zero
  placebo: false  # true moves each initial weight by one ulp, to show what rounding alone does
  log_every: 50

# If you change one of these, the run is scored again but not trained again.
evaluation:
  split: test  # or validation, a separate set of the same size, for tuning
  tau: 0.95  # the share of examples whose diversity must reach ϑ
  delta: 0.05  # the probability that a theorem's bound, or ϑ's confidence bound, fails
  draws: ${by_budget:256,{quick:64,smoke:2}}  # random sign vectors for the Rademacher estimate
  predictions: ${by_budget:20000,{quick:2000,smoke:100}}  # how many held-out examples `error` is measured on
