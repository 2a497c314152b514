_target_: ebmlab.diversity.VarianceCovariance
target: 1.0  # the standard deviation that each feature should reach
covariance_weight: 0.04
