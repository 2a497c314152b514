# @package _global_
# The paper's protocol. Other budgets change it in preset/mnist_<budget>.yaml.
defaults:
  - override /data: mnist
  - override /energy: mnist_cnn
  - override /loss: contrastive_divergence
  - override /sampler: langevin
  - override /regulariser: spread

experiment:
  _target_: ebmlab.experiments.Generation
  name: mnist
  steps: 28080  # 60 epochs
  epoch_steps: 468  # after each, the learning rate decays and the model is validated
  batch_size: 128
  learning_rate: 1e-4
  decay: 0.97
  cooldown: 0.0  # the last share of the steps, over which the learning rate falls to zero
  adam_betas: [0.0, 0.999]
  clip_norm: 0.1  # of the parameters' gradient
  data_noise: 0.005
  buffer_size: 8192
  restart_rate: 0.05  # the share of chains that start from noise
  weight_averaging: 0.0  # the decay of the weights that are validated and scored; 0 is off
  select: validation  # the epoch with the widest energy gap between noise and validation images; or last
  spectral_norm: false  # true holds each layer's largest singular value at 1; or give another value
  placebo: false  # true moves each initial weight by one ulp, to show what rounding alone does
  snapshots: 0  # this many evenly spaced weights are kept and scored, to plot quality against time
  feature_layer: null  # the features are this layer's input; by default the last linear layer's
  log_every: 50

# Changing these scores a run again, without training it again.
evaluation:
  # Or random_conv, inception_softmax, a hub model such as facebook/dinov2-small, or its folder.
  extractor: ${by_budget:inception,{standard:digits,quick:digits,smoke:digits}}
  weights: null  # Inception's file or a hub model's folder, in place of the download
  weights_url: null  # an address for Inception's, in place of the publisher's
  split: test  # the real images to compare with; use validation when tuning
  held_out: null  # use only this many of them, to spare a slow extractor
  samples: 10000
  steps: 256  # this and the next four: the fresh Langevin chains
  step_size: 10
  noise: 0.005
  grad_clip: 0.03
  seed: null  # by default the run's
  copy_samples: 400  # how many of the samples are compared with every training image
  snapshot_samples: 2000  # chains for each of experiment.snapshots
  likelihood: false  # bits per dimension, by annealed importance sampling; `ebmlab evaluate` turns it on
  likelihood_chains: 32
  likelihood_levels: 500
