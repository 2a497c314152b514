_target_: ebmlab.bounds.AbsoluteEnergy
width: 16  # D
weight_bound: 1.0  # on each of the head's weights
feature_norm: 2.0  # A
radius: 1.0  # of each feature's weights and bias
activation: relu  # or swish or identity, which can be negative
