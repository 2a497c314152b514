# @package _global_
# module/plane.yaml has its settings.
defaults:
  - override /module: plane
  - override /data: swiss_roll
  - override /energy: mlp
  - override /loss: contrastive_plane
  - override /sampler: sgld
  - override /regulariser: spread
  - override /optimizer: adam

experiment:
  name: swiss_roll
