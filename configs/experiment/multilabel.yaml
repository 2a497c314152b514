# @package _global_
# module/multilabel.yaml has its settings.
defaults:
  - override /module: multilabel
  - override /data: yeast
  - override /energy: pairwise
  - override /loss: fenchel_young
  - override /regulariser: spread

experiment:
  name: multilabel
