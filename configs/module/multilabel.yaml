# @package _global_
experiment:
  _target_: ebmlab.experiments.Multilabel
  # Every pair of a learning rate and a penalty is trained, as one batched model.
  # The pair that is best on held-out rows is then fitted on all training rows.
  # The small grid of `quick` was chosen on validation rows.
  learning_rates: ${by_budget:[1e-5,2.8e-5,7.7e-5,2.2e-4,6e-4,1.7e-3,4.6e-3,1.3e-2,3.6e-2,1e-1],{quick:[3e-3,1e-2,3e-2],smoke:[1e-2]}}
  l2_penalties: ${by_budget:[1e-4,1.8e-3,3.2e-2,0.56,10],{quick:[3e-3,3e-2,1e-1],smoke:[1e-3,1e-1]}}
  steps: ${by_budget:400,{quick:200,smoke:10}}  # Adam's steps in the search, and again in the refit
  batch_size: 64
  decay: true  # the learning rate falls linearly to zero
  hidden: null  # the width of our energies: null is the paper's, and auto depends on the number of labels
  validation_fraction: 0.25  # the share of the training rows on which the pairs are compared
  split: null  # another spelling of evaluation.split
  placebo: false  # true moves each initial weight by one ulp, to show what rounding alone does
  log_every: 50

evaluation:
  # The default is test. With validation, a fifth of the training rows is held out and scored instead, for tuning.
  split: null
  folds: null  # 5 scores by cross-validation over all rows instead, with a new search and refit for each fold
  mode: false  # true adds `mode_subset_accuracy`, of the likeliest label set, for up to 14 labels
