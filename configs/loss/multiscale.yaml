_target_: ebmlab.losses.MultiscaleMatching
blur: 1.0  # exp(-E) models the data blurred by noise with this standard deviation.
least_blur: 0.2  # The model learns to remove noise at levels from least_blur to most_blur.
most_blur: 4.0
contrast: 2.0  # This weights the contrastive term, which keeps long chains on the data.
chains: 16  # This many chains advance at each training step.
coarse: 0.0  # This gives extra weight to errors in the mean colours of image patches.
