_target_: ebmlab.losses.DenoisingScoreMatching
noise: 0.1  # The model learns the data blurred by Gaussian noise with this standard deviation.
