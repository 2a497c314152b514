_target_: ebmlab.continual.OneNegative
negatives: classes  # With `examples`, the negative is another example's label, as in Li et al.'s CIFAR-100 runs.
