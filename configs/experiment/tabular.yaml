# @package _global_
# module/tabular.yaml has its settings.
defaults:
  - override /module: tabular
  - override /data: breast_cancer
  - override /energy: table_ensemble
  - override /regulariser: spread

experiment:
  name: tabular
