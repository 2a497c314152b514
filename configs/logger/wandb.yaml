_target_: ebmlab.runs.WandbLogger
mode: offline  # With online, logs are uploaded at once, which needs a wandb login.
project: ebmlab
entity: null  # The default is $WANDB_ENTITY, or else that of your account.
