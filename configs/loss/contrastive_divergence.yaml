_target_: ebmlab.losses.ContrastiveDivergence
alpha: 0.1  # the weight of the squared energies
