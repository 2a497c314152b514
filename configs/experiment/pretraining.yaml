# @package _global_
# module/pretraining.yaml has its settings.
defaults:
  - override /module: pretraining
  - override /data: cifar10
  - override /optimizer: adam

experiment:
  name: pretraining
