defaults:
  - _self_
  - data: null
  - energy: null
  - loss: null
  - sampler: null
  - regulariser: null
  - budget: quick
  - logger: wandb
  - experiment: mnist
  - optional protocol: ${experiment}_${data}
  - optional preset: ${experiment}_${budget}
  - recipe: null
  - override hydra/job_logging: none

beta: 0.0  # the regulariser's weight
seed: 0
tag: ""  # part of a run's identity: a new tag forces a fresh run
device: cpu  # or cuda, cuda:N, mps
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
