_target_: ebmlab.losses.MultiscaleMatching
blur: 1.0  # exp(-E) is the data blurred by this much noise
least_blur: 0.2  # this and the next: the noise that it learns to remove
most_blur: 4.0
contrast: 2.0  # the weight of the term that keeps long chains on the data
chains: 16  # that advance at each step
coarse: 0.0  # the extra weight of errors in the mean colours of patches
