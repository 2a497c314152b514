_target_: ebmlab.losses.DenoisingScoreMatching
noise: 0.1  # the model learns the data blurred by this much
