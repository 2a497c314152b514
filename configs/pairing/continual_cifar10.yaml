# @package _global_
experiment:
  # 5,000 steps give the paper's baseline and 2,000 do not: see results/cifar10-protocol.
  aware_steps: ${by_budget:5000,{standard:250,quick:800,smoke:2}}
