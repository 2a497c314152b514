_target_: ebmlab.energies.ResidualEnergy
width: ${by_budget:64,{quick:16,smoke:4}}  # the first stage's channels; there are 4 times as many features
blocks: 1  # in each stage
spectral_norm: false  # true holds each layer's operator norm at 1; or give another value
