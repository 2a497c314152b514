# @package _global_
# This scales stable_colour up for a GPU. Neither its samples nor its time have been measured.
defaults:
  - stable_colour

energy:
  width: ${by_budget:128,{smoke:4}}
  blocks: 2
loss:
  chains: ${by_budget:64,{smoke:16}}
experiment:
  steps: ${by_budget:100000,{quick:1600,smoke:12}}
  batch_size: ${by_budget:128,{smoke:16}}
  learning_rate: 1e-3
  buffer_size: ${by_budget:2048,{smoke:80}}
  weight_averaging: ${by_budget:0.9995,{quick:0.99}}
