# This synthetic task has six labels that are nearly a function of x, with a rank-one coupling that varies with x.
_target_: ebmlab.data.CoupledLabels
coupling: varying
strength: 2.0  # At 0, the labels are independent given x.
temperature: 0.02
samples: 2000
test_samples: 1000
sample_seed: ${seed}  # Each seed draws its own true energy and its own rows.
