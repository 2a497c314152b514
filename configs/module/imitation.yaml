# @package _global_
experiment:
  _target_: ebmlab.experiments.Imitation
  # Every pair of a learning rate and a penalty is trained, as one batched model.
  # The pair that is best on the validation episodes is kept.
  learning_rates: ${by_budget:[1e-3,3e-3,1e-2,3e-2],{quick:[1e-2],smoke:[1e-2]}}
  l2_penalties: ${by_budget:[1e-6,1e-5,1e-4,1e-3,1e-2],{quick:[1e-6,1e-4,3e-3],smoke:[1e-3,1e-1]}}
  steps: ${by_budget:10000,{quick:2500,smoke:10}}
  batch_size: 128
  decay: true  # the learning rate falls linearly to zero
  hidden: 128  # the width of our energies; their default is too narrow for a few observations
  placebo: false  # true moves each initial weight by one ulp, to show what rounding alone does
  log_every: 100

evaluation:
  split: test  # validation scores on the validation episodes, and from other starting states, for tuning
  rollouts: false  # true adds `return` and `success`, and needs the control extra
  episodes: ${by_budget:100,{smoke:2}}
  rollout_seed: 0  # every run starts from the same states
