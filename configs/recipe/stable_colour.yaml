# @package _global_
# This adapts recipe=stable to photographs, whose detail is finer than a digit's and whose overall colour
# varies far more. It was chosen on CIFAR-10's validation images.
defaults:
  - stable

energy:
  width: ${by_budget:48,{standard:24,quick:24,smoke:4}}
loss:
  blur: 0.15
  least_blur: 0.1
  most_blur: 3.5
  contrast: 0.5
  coarse: 0.3
sampler:
  step_size: 0.015
  denoising: 1
experiment:
  steps: ${by_budget:16000,{standard:9000,quick:1600,smoke:12}}
  chains_from: 0.75
evaluation:
  steps: ${by_budget:48,{smoke:4}}
  annealing: ${by_budget:48,{smoke:4}}
  start: gaussian
  first_blur: 3.0
  step_size: 0.0075
  denoising: 1
