_target_: ebmlab.diversity.SpreadRegulariser
# This says how the term is summed over examples. batch_sum scales it as a sum over a batch of 128.
# dataset_sum scales it as a sum over the training set, as the paper writes it, which is 469 times larger on MNIST.
# batch_mean is the mean over the batch, which is 128 times smaller than batch_sum.
reading: batch_sum
