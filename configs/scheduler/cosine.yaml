# A scheduler takes the place of the experiment's own schedule, and is stepped with every batch.
_target_: torch.optim.lr_scheduler.CosineAnnealingLR
T_max: null  # null is all of training
eta_min: 0.0
