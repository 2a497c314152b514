# The config of one run. Each group in this list is a folder of options, and a later entry wins over an earlier one.
defaults:
  - _self_
  - module: null
  - data: null
  - energy: null
  - loss: null
  - sampler: null
  - regulariser: null
  - optimizer: null
  - scheduler: null
  - trainer: default
  - callbacks: null
  - budget: quick
  - logger: wandb
  - optional pairing: ${module}_${data}
  - experiment: mnist
  - recipe: null
  - override hydra/job_logging: none

beta: 0.0  # The weight of the diversity regulariser.
# Set this in place of beta, and a pilot run chooses the beta at which the norm of the regulariser's gradient is
# this fraction of the loss's. A negative ratio gives a negative beta.
gradient_ratio: null
seed: 0
tag: ""  # The tag is part of a run's identity, so a new tag forces a fresh run.
reuse: same_code  # With any_code, runs that other code made are reused and resumed too.
init_from: null  # Give a finished run's folder to start from its weights.
device: auto  # The other choices are cpu, cuda, cuda:N and mps.
data_dir: ${default_data_dir:}  # This is $EBMLAB_DATA if that is set, and otherwise the user's cache folder.
runs_dir: runs  # Each run gets a folder in here.

# Each run makes its own folder, so Hydra needs none.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${runs_dir}/sweeps/${now:%Y-%m-%d_%H-%M-%S}
    subdir: .
