# @package _global_
defaults:
  - override /data: yeast
  - override /energy: pairwise
  - override /loss: fenchel_young
  - override /regulariser: spread

experiment:
  _target_: ebmlab.experiments.Multilabel
  name: multilabel
  # Every pair is trained, as one batched model. The best on held-out rows is then fitted on all rows.
  learning_rates: [1e-5, 2.8e-5, 7.7e-5, 2.2e-4, 6e-4, 1.7e-3, 4.6e-3, 1.3e-2, 3.6e-2, 1e-1]
  l2_penalties: [1e-4, 1.8e-3, 3.2e-2, 0.56, 10]
  steps: 400  # of Adam, in the search and again in the refit
  batch_size: 64
  decay: true  # the learning rate falls linearly to zero
  validation_fraction: 0.25
  log_every: 50
