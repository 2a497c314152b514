# @package _global_
# This run trains a trunk for the CIFAR-100 networks to freeze. The recipe is inferred from the trunk that Li et al.
# load: its batch norm has counted 39,000 batches, which is 100 epochs at 128 images, and its weights have moved as
# far as Adam moves them in that time at a rate of 1e-3.
experiment:
  _target_: ebmlab.experiments.TrunkPretraining
  steps: ${by_budget:39000,{standard:4875,quick:1000,smoke:2}}
  batch_size: ${by_budget:128,{quick:64,smoke:8}}
  learning_rate: ${by_budget:1e-3,{quick:2e-3,smoke:1e-4}}
  channels: 16
  width: ${by_budget:2000,{quick:256,smoke:16}}
  augment: ${by_budget:true,{quick:false}}
  split: null  # another spelling of evaluation.split
  placebo: false  # true moves each initial weight by one ulp, to show what rounding alone does
  log_every: 50

evaluation:
  # The default is test. With validation, a tenth of the training images is held out and scored instead, for tuning.
  split: null
