# @package _global_
# This trains recipe=stable on labelled images. See docs/classes.md.
defaults:
  - /recipe/stable
  - override /module: classes
  - override /data: mnist
  - override /regulariser: spread

experiment:
  name: classes
