# @package _global_
# module/images.yaml has its settings.
defaults:
  - override /module: images
  - override /data: mnist
  - override /energy: mnist_cnn
  - override /loss: contrastive_divergence
  - override /sampler: langevin
  - override /regulariser: spread
  - override /optimizer: adam

experiment:
  name: mnist
