_target_: ebmlab.data.SyntheticPoints
shape: rings
train: 10000
held_out: ${by_budget:10000,{smoke:500}}  # The validation set and the test set each have this many points.
