_target_: ebmlab.losses.ContrastiveDivergence
alpha: 0.1  # This weights the penalty on the squared energies.
