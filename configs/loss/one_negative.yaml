_target_: ebmlab.continual.OneNegative
negatives: classes  # or examples, Li et al.'s rule for CIFAR-100
