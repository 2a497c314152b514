_target_: torch.optim.Adam
lr: null  # With null, lr and betas come from experiment.learning_rate and experiment.adam_betas.
betas: null
eps: null
weight_decay: null
fused: true
