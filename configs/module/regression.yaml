# @package _global_
# One set of settings serves all tables. They are also the defaults of EnergyRegressor.
experiment:
  _target_: ebmlab.experiments.Regression
  steps: ${by_budget:1500,{smoke:4}}  # of AdamW; the best of 15 checkpoints on the validation rows is kept
  batch_size: 128
  learning_rate: 0.005  # the peak; the rate rises for 5% of the steps, and then falls linearly to zero
  weight_decay: 0.05
  split: null  # another spelling of evaluation.split
  placebo: false  # true moves each initial weight by one ulp, to show what rounding alone does
  log_every: 100

evaluation:
  # The default is test. With validation, a fifth of the training rows is held out and scored instead, for tuning.
  split: null
