# The likelihood is exact. It sums over every label set, so it allows at most 10 labels.
_target_: ebmlab.fenchel_young.LikelihoodLoss
