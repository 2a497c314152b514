# Muon uses orthogonalised momentum for matrices and convolution kernels, and Adam for the other parameters.
_target_: ebmlab.training.muon.Muon
lr: null  # With null, lr and betas come from experiment.learning_rate and experiment.adam_betas.
betas: null
momentum: 0.95
