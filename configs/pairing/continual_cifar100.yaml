# @package _global_
experiment:
  tasks: 10
  aware_steps: ${by_budget:5000,{standard:625,quick:80,smoke:2}}
  agnostic_steps: ${by_budget:1950,{standard:244,quick:80,smoke:2}}
  batch_size: ${by_budget:128,{quick:64,smoke:8}}
  learning_rate: ${by_budget:1e-4,{quick:3e-4}}
  augment: false
  pretraining: ${by_budget:[],{paper:published}}
