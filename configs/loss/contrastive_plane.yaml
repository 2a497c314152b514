# Contrastive divergence for the plane. The penalty flattens the density, so it is lighter than for images.
_target_: ebmlab.losses.ContrastiveDivergence
alpha: 0.03
