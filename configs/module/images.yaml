# @package _global_
# The paper's protocol. `quick` is recipe=fast cut short, chosen on the β = 0 row against validation images.
experiment:
  _target_: ebmlab.experiments.Generation
  steps: ${by_budget:28080,{standard:2808,quick:2000,smoke:12}}  # 60 epochs, or 6 at standard
  epoch_steps: ${by_budget:468,{smoke:6}}  # after each, the learning rate decays and the model is validated
  batch_size: ${by_budget:128,{quick:32,smoke:16}}
  learning_rate: ${by_budget:1e-4,{quick:1e-3,smoke:1e-3}}
  decay: 0.97
  cooldown: 0.0  # the last share of the steps, over which the learning rate falls to zero
  adam_betas: [0.0, 0.999]
  clip_norm: 0.1  # of the parameters' gradient
  data_noise: 0.005
  buffer_size: ${by_budget:8192,{smoke:128}}
  restart_rate: ${by_budget:0.05,{quick:0.3}}  # the share of chains that start afresh
  chains_from: 0.0  # with loss=multiscale, the first share of the steps, which run no chains
  weight_averaging: ${by_budget:0.0,{quick:0.99}}  # the decay of the weights that are validated and scored; 0 is off
  # The epoch with the widest energy gap between noise and validation images; a short run is best at its end.
  select: ${by_budget:validation,{quick:last}}
  spectral_norm: false  # true holds each layer's largest singular value at 1; or give another value
  placebo: false  # true moves each initial weight by one ulp, to show what rounding alone does
  snapshots: 0  # this many evenly spaced weights are kept and scored, to plot quality against time
  feature_layer: null  # the features are this layer's input; by default the last linear layer's
  log_every: ${by_budget:50,{smoke:4}}

# Changing these scores a run again, without training it again.
evaluation:
  # Or random_conv, inception_softmax, inception_timm, inception_timm_softmax, inception_timm_ignite,
  # a hub model such as facebook/dinov2-small, or its folder.
  extractor: ${by_budget:inception,{standard:digits,quick:digits,smoke:digits}}
  weights: null  # Inception's file or a hub model's folder, in place of the download
  weights_url: null  # an address for Inception's, in place of the publisher's
  split: ${by_budget:test,{smoke:validation}}  # the real images to compare with; use validation when tuning
  held_out: null  # use only this many of them, to spare a slow extractor
  floor_draws: 1  # sets of real images that the floor is a mean over; two or more also give its spread
  samples: ${by_budget:10000,{quick:1024,smoke:80}}
  steps: ${by_budget:256,{quick:36,smoke:8}}  # this and the next ten: the fresh Langevin chains
  step_choices: []  # lengths to choose from on validation images, in place of steps
  step_size: ${by_budget:10,{quick:50}}
  noise: 0.005
  grad_clip: 0.03
  blur: null  # for an energy of blurred images: chains then start at the mean image, and end by denoising
  annealing: 0  # the first steps, over which their noise falls from first_blur to blur
  first_blur: 4.0
  start: mean  # or gaussian, fitted to the images: for those that vary more than first_blur covers
  denoising: 1  # the last steps, which have no noise
  seed: null  # by default the run's
  long_samples: ${by_budget:2000,{quick:512,smoke:80}}  # chains that are scored at 1, 3 and 10 times their length, or null
  copy_samples: ${by_budget:400,{smoke:16}}  # how many of the samples are compared with every training image
  snapshot_samples: ${by_budget:2000,{smoke:80}}  # chains for each of experiment.snapshots
  likelihood: false  # bits per dimension, by annealed importance sampling; `ebmlab evaluate` turns it on
  likelihood_chains: ${by_budget:32,{smoke:4}}
  likelihood_levels: ${by_budget:500,{smoke:5}}
  # More outliers, for auroc_<name>: cifar10, a path, {path: P, name: N, pixel_range: [0, 1]}, or a list of those.
  # Ours are scored too: noise, scrambled, inverted, upside_down and mirrored, or those that the list names.
  ood: null
