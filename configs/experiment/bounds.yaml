# @package _global_
# module/bounds.yaml has its settings.
defaults:
  - override /module: bounds
  - override /data: synthetic_regression
  - override /energy: joint_squared
  - override /regulariser: spread
  - override /optimizer: adam

experiment:
  name: bounds
