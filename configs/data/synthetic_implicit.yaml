_target_: ebmlab.bounds.SyntheticTask
target: implicit
samples: 256
test_samples: ${by_budget:200000,{quick:20000,smoke:200}}
inputs: 8
sample_seed: ${seed}  # the theorems are about the draw of the sample, so each seed has its own
