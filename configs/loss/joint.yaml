_target_: ebmlab.continual.JointTraining
