# A scheduler takes the place of the experiment's own schedule, and is stepped with every batch.
_target_: torch.optim.lr_scheduler.CosineAnnealingLR
T_max: null  # With null, this is the total number of training steps.
eta_min: 0.0
