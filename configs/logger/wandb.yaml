_target_: ebmlab.runs.WandbLogger
mode: offline  # or online
project: ebmlab
entity: null
