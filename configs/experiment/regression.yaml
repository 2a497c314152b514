# @package _global_
# module/regression.yaml has its settings.
defaults:
  - override /module: regression
  - override /data: branching_curve
  - override /energy: regression_ensemble
  - override /regulariser: spread

experiment:
  name: regression
