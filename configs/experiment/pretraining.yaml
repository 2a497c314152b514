# @package _global_
# The run that the CIFAR-100 networks take their frozen trunk from.
defaults:
  - override /data: cifar10

experiment:
  _target_: ebmlab.experiments.TrunkPretraining
  name: pretraining
  steps: ${by_budget:19500,{standard:2438,quick:1000,smoke:2}}
  batch_size: ${by_budget:256,{quick:64,smoke:8}}
  learning_rate: ${by_budget:1e-4,{quick:2e-3}}
  channels: 16
  width: ${by_budget:2000,{quick:256,smoke:16}}
  augment: ${by_budget:true,{quick:false}}
  log_every: 50
