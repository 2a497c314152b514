_target_: ebmlab.fenchel_young.SquaredErrorLoss
project: true  # With false, this is plain regression on a unary energy's unclipped output.
