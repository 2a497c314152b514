# @package _global_
# This trains an energy whose long chains stay on the data. It was chosen on validation images.
# See docs/stable.md.
defaults:
  - override /energy: unet
  - override /loss: multiscale
  - override /sampler: annealed
  - override /optimizer: muon

experiment:
  steps: ${by_budget:12000,{quick:2000,smoke:12}}
  batch_size: ${by_budget:32,{smoke:16}}
  learning_rate: 4e-3
  decay: 1.0
  cooldown: 0.6
  adam_betas: [0.9, 0.99]
  clip_norm: 1.0
  data_noise: 0.0
  buffer_size: ${by_budget:256,{smoke:80}}
  restart_rate: 0.02
  chains_from: 0.5
  weight_averaging: ${by_budget:0.997,{quick:0.99}}
  select: last
evaluation:
  steps: ${by_budget:48,{quick:32,smoke:4}}
  annealing: ${by_budget:32,{smoke:4}}
  step_size: 0.33  # a third of a full denoising step
  blur: ${sampler.blur}
  denoising: 3
  noise: tied
  grad_clip: null
