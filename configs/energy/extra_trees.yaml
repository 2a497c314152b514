_target_: ebmlab.learners.ExtraTreesBaseline
