# This is contrastive divergence for 2-D points.
# The penalty on the squared energies flattens the density, so its weight is lower than for images.
_target_: ebmlab.losses.ContrastiveDivergence
alpha: 0.03
