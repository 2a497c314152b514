# @package _global_
# These settings come from Li et al.'s CIFAR-10 script. pairing/continual_<data>.yaml has what differs for a data set.
backbone: null  # a frozen trunk under the energy: a hub model such as timm/resnet18.a1_in1k, or its folder
experiment:
  _target_: ebmlab.experiments.Continual
  tasks: 5
  class_order: natural  # or shuffled (by the seed), or a list of all classes
  boundaries: aware  # or agnostic: tasks fade into each other unannounced
  # The number of steps for each task, with aware and with agnostic boundaries.
  aware_steps: ${by_budget:2000,{standard:250,quick:800,smoke:2}}
  agnostic_steps: ${by_budget:3900,{standard:488,quick:800,smoke:2}}
  batch_size: ${by_budget:128,{quick:16,smoke:8}}
  learning_rate: ${by_budget:1e-4,{quick:2e-4}}
  augment: ${by_backbone:${by_budget:true,{quick:false}},false}  # random crops and flips; they turn feature caching off
  split: null  # another spelling of evaluation.split
  # For an energy with a frozen trunk, this lists overrides for the run that trains the trunk. With `published`, there
  # is no such run, and Li et al.'s own trunk is downloaded.
  pretraining: []
  backbone: ${backbone}
  backbone_size: null  # images are scaled to this many pixels across; by default the model's own
  # float32, bfloat16, or auto, which takes bfloat16 if the processor has it and there is no CUDA card.
  backbone_precision: ${by_backbone:float32,auto}
  feature_layer: null  # the layer whose input is regularised; by default the last linear layer
  feature_labels: own  # or all: the regulariser is summed over the labels that the loss scores
  placebo: false  # true moves each initial weight by one ulp, to show what rounding alone does
  log_every: 50

evaluation:
  # The default is test. With validation, a tenth of the training images is held out and scored instead, for tuning.
  split: null
