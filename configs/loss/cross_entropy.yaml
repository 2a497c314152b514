_target_: ebmlab.fenchel_young.CrossEntropyLoss
epsilon: 1e-3  # Probabilities are clipped by this much, because a sparse argmax can give the true label 0.
