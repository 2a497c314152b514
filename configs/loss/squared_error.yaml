_target_: ebmlab.fenchel_young.SquaredErrorLoss
project: true  # false is plain regression on a unary energy's unclipped output
