_target_: ebmlab.continual.LabelsTrick
