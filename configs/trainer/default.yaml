# Lightning's Trainer. null leaves a setting to the experiment, or else to Lightning. Add others with a +.
_target_: pytorch_lightning.Trainer
precision: null  # 32-true; or bf16-mixed, 16-mixed
gradient_clip_val: null  # experiment.clip_norm, where there is one; 0 is off
val_check_interval: null  # in steps, for an experiment that has no validation of its own
max_epochs: null  # this or the next says how long your own LightningModule trains
max_steps: null
