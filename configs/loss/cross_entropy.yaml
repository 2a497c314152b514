_target_: ebmlab.fenchel_young.CrossEntropyLoss
epsilon: 1e-3  # probabilities are clipped here, as a sparse argmax can be exactly wrong
