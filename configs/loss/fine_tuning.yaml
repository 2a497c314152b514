_target_: ebmlab.continual.FineTuning
