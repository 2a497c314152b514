# This synthetic task has six noisy labels, which are coupled so that about two are on.
_target_: ebmlab.data.CoupledLabels
coupling: count
strength: 6.0  # At 0, the labels are independent given x.
temperature: 1.0
samples: 2000
test_samples: 1000
sample_seed: ${seed}  # Each seed draws its own true energy and its own rows.
