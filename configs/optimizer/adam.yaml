_target_: torch.optim.Adam
lr: null  # null leaves this and the next to the experiment: its learning_rate and adam_betas
betas: null
eps: null
weight_decay: null
fused: true
