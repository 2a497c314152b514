# @package _global_
# module/imitation.yaml has its settings.
defaults:
  - override /module: imitation
  - override /data: door
  - override /energy: pairwise
  - override /loss: fenchel_young
  - override /regulariser: spread

experiment:
  name: imitation
