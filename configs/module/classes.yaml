# @package _global_
# This adds labels to module/images.yaml, which explains the other settings. See docs/classes.md.
defaults:
  - images

experiment:
  _target_: ebmlab.experiments.ClassGeneration
  classifier_weight: 0.3  # the weight of the classifier's cross-entropy in the loss
  classifier_shift: 1  # the classifier's training images are moved by up to this many pixels each way
  classifier_noise: 2.5  # half of those images get noise, of up to this many times loss.blur
evaluation:
  guidance: 2.0  # chains follow E(x | c) minus this many times the classifier's log p(c | x)
