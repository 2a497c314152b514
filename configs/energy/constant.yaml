_target_: ebmlab.learners.ConstantBaseline
