_target_: ebmlab.data.SyntheticPoints
shape: rings
train: 10000
held_out: ${by_budget:10000,{smoke:500}}  # for validation, and as many again for testing
