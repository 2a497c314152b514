# @package _global_
# This trains recipe=stable on labelled images, for fewer steps. See docs/classes.md.
defaults:
  - /recipe/stable
  - override /module: classes
  - override /data: mnist
  - override /regulariser: spread

experiment:
  name: classes
  steps: ${by_budget:8000,{quick:2000,smoke:12}}
