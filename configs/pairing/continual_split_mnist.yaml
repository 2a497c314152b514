# @package _global_
# Cheap enough to run at full length.
experiment:
  aware_steps: ${by_budget:2000,{smoke:2}}
  agnostic_steps: ${by_budget:870,{smoke:2}}
  batch_size: 128
  learning_rate: 1e-4
  augment: false
