_target_: ebmlab.learners.LogisticBaseline
