_target_: ebmlab.diversity.VarianceCovariance
target: 1.0  # Each feature should reach this standard deviation.
covariance_weight: 0.04
