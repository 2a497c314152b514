# These are arguments of Lightning's Trainer. With null, the experiment's value applies, or else Lightning's default.
# Add any other argument with a plus sign, as in +trainer.deterministic=true.
_target_: pytorch_lightning.Trainer
precision: null  # The default is 32-true. Use bf16-mixed or 16-mixed for mixed precision.
gradient_clip_val: null  # The default is experiment.clip_norm, if the experiment has one. 0 turns clipping off.
val_check_interval: null  # This counts steps, and is for experiments with no validation schedule of their own.
max_epochs: null  # Set max_epochs or max_steps to say how long your own LightningModule trains.
max_steps: null
