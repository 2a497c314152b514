# @package _global_
experiment:
  steps: 2808  # 6 epochs
