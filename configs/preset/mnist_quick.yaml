# @package _global_
experiment:
  steps: 2200
evaluation:
  extractor: digits
  samples: 1024
