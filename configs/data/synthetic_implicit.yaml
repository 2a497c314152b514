_target_: ebmlab.bounds.SyntheticTask
target: implicit
samples: 256
test_samples: ${by_budget:200000,{quick:20000,smoke:200}}
inputs: 8
sample_seed: ${seed}  # The theorems are about a random training set, so each seed draws its own.
