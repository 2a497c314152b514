# @package _global_
# module/continual.yaml has its settings.
defaults:
  - override /module: continual
  - override /data: cifar10
  - override /energy: gated_conv
  - override /loss: one_negative
  - override /regulariser: spread
  - override /optimizer: adam

experiment:
  name: continual
