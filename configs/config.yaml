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

beta: 0.0  # the regulariser's weight
seed: 0
tag: ""  # part of a run's identity: a new tag forces a fresh run
reuse: same_code  # any_code also takes and resumes runs that other code made
init_from: null  # a finished run's folder, whose weights this one starts from
device: auto  # or cpu, cuda, cuda:N, mps
data_dir: ${default_data_dir:}  # $EBMLAB_DATA, else the user's cache folder
runs_dir: runs

# Each run makes its own folder, so Hydra needs none.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${runs_dir}/sweeps/${now:%Y-%m-%d_%H-%M-%S}
    subdir: .
