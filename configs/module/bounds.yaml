# @package _global_
# The paper has no such experiment, so every setting is our choice.
experiment:
  _target_: ebmlab.experiments.Bounds
  steps: ${by_budget:4000,{quick:400,smoke:5}}
  batch_size: 128  # or the whole training set, if that is smaller
  learning_rate: 0.05  # of Adam; it falls linearly to zero
  placebo: false  # true moves each initial weight by one ulp, to show what rounding alone does
  log_every: 50

# Changing these scores a run again, without training it again.
evaluation:
  split: test  # or validation: as many examples again, which a search is scored on
  tau: 0.95  # the share of examples that reach ϑ
  delta: 0.05  # of the theorems, and of ϑ's confidence bound
  draws: ${by_budget:256,{quick:64,smoke:2}}  # sign vectors, for the Rademacher estimate
  predictions: ${by_budget:20000,{quick:2000,smoke:100}}  # the test examples that `error` is measured on
