_target_: torch.optim.SGD
lr: null  # null is experiment.learning_rate
momentum: 0.9
weight_decay: 0.0
nesterov: false
