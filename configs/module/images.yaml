# @package _global_
# This is the paper's protocol. `quick` is a shorter recipe=fast, which was chosen on validation images at β = 0.
experiment:
  _target_: ebmlab.experiments.Generation
  steps: ${by_budget:28080,{standard:2808,quick:2000,smoke:12}}  # 60 epochs, or 6 at standard
  epoch_steps: ${by_budget:468,{smoke:6}}  # after each epoch, the learning rate decays and the model is validated
  batch_size: ${by_budget:128,{quick:32,smoke:16}}
  learning_rate: ${by_budget:1e-4,{quick:1e-3,smoke:1e-3}}
  decay: 0.97  # the learning rate is multiplied by this after each epoch
  cooldown: 0.0  # the learning rate falls to zero over this final share of the steps
  adam_betas: [0.0, 0.999]
  clip_norm: 0.1  # the parameters' gradient is clipped to this norm
  data_noise: 0.005  # the standard deviation of the noise that is added to training images
  buffer_size: ${by_budget:8192,{smoke:128}}
  restart_rate: ${by_budget:0.05,{quick:0.3}}  # the share of chains that start afresh
  chains_from: 0.0  # with loss=multiscale, chains start after this share of the steps
  weight_averaging: ${by_budget:0.0,{quick:0.99}}  # the decay of the moving average that is scored; 0 turns it off
  # `validation` keeps the epoch with the widest energy gap between noise and validation images.
  # `last` keeps the final weights, which are the best of a short run.
  select: ${by_budget:validation,{quick:last}}
  spectral_norm: false  # true holds each layer's largest singular value at 1; or give another value
  placebo: false  # true moves each initial weight by one ulp, to show what rounding alone does
  snapshots: 0  # this many evenly spaced weights are kept and scored, to plot quality against time
  feature_layer: null  # the layer whose input is regularised; by default the last linear layer
  log_every: ${by_budget:50,{smoke:4}}

# If you change one of these, the run is scored again but not trained again.
evaluation:
  # The network whose features are compared: inception, digits, random_conv, inception_softmax,
  # inception_timm, inception_timm_softmax, inception_timm_ignite,
  # a hub model such as facebook/dinov2-small, or its folder.
  extractor: ${by_budget:inception,{standard:digits,quick:digits,smoke:digits}}
  weights: null  # Inception's file or a hub model's folder, in place of the download
  weights_url: null  # an address for Inception's weights, in place of the publisher's
  extractor_precision: null  # float32; or for Inception or a hub model bfloat16, or auto to take that where it is faster
  split: ${by_budget:test,{smoke:validation}}  # the real images to compare with; use validation when tuning
  held_out: null  # use only this many of them, to spare a slow extractor
  floor_draws: 1  # the floor is averaged over this many sets of real images; two or more give its spread
  samples: ${by_budget:10000,{quick:1024,smoke:80}}
  # The settings from `steps` to `seed` describe the Langevin chains that draw the samples.
  steps: ${by_budget:256,{quick:36,smoke:8}}
  step_choices: []  # lengths to choose from on validation images, in place of steps
  step_size: ${by_budget:10,{quick:50}}
  noise: 0.005
  grad_clip: 0.03
  blur: null  # the noise level that the energy was trained at; chains then anneal, and end by denoising
  annealing: 0  # the noise falls from first_blur to blur over this many steps
  first_blur: 4.0
  start: mean  # the mean image, or a fitted gaussian for images that vary more than first_blur covers
  denoising: 1  # the number of final steps that add no noise
  seed: null  # by default the run's seed
  long_samples: ${by_budget:2000,{quick:512,smoke:80}}  # chains that are scored at 1, 3 and 10 times their length, or null
  copy_samples: ${by_budget:400,{smoke:16}}  # how many of the samples are compared with every training image
  snapshot_samples: ${by_budget:2000,{smoke:80}}  # chains for each of experiment.snapshots
  likelihood: false  # bits per dimension, by annealed importance sampling; `ebmlab evaluate` turns it on
  likelihood_chains: ${by_budget:32,{smoke:4}}
  likelihood_levels: ${by_budget:500,{smoke:5}}
  # Further outliers, each scored as auroc_<name>: cifar10, a path, {path: P, name: N, pixel_range: [0, 1]}, or a list of those.
  # Ours are noise, scrambled, inverted, upside_down and mirrored. All are scored, unless the list names some.
  ood: null
