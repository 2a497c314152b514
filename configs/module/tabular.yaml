# @package _global_
# One set of settings serves all tables. They are also the defaults of EnergyDensity.
experiment:
  _target_: ebmlab.experiments.Tabular
  steps: ${by_budget:1000,{smoke:4}}  # of AdamW; the best of 15 checkpoints on the validation rows is kept
  batch_size: 128
  learning_rate: 0.025  # the peak; the rate rises for 5% of the steps, and then falls linearly to zero
  weight_decay: 0.05
  split: null  # another spelling of evaluation.split
  placebo: false  # true moves each initial weight by one ulp, to show what rounding alone does
  log_every: 100

evaluation:
  # The default is test. With validation, other rows are held out and scored instead, for tuning.
  split: null
  samples: 2000  # the rows that `ebmlab sample` draws, and the most that a classifier tells from real ones
  seed: null  # of those draws; by default the run's seed
