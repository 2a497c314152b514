_target_: torch.optim.SGD
lr: null  # With null, this is experiment.learning_rate.
momentum: 0.9
weight_decay: 0.0
nesterov: false
