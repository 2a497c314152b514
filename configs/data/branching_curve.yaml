# This is the first 1-D task of Gustafsson, Danelljan and Schön (2022). Its true density is known.
_target_: ebmlab.data.BranchingCurve
samples: ${by_budget:2000,{smoke:200}}
test_samples: ${by_budget:2000,{smoke:50}}
sample_seed: ${seed}  # Each seed draws its own points.
