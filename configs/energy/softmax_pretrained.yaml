_target_: ebmlab.continual.PretrainedClassifier
channels: ${by_budget:16,{smoke:2}}
width: ${by_budget:2000,{quick:1000,smoke:32}}
# With training, as in Li et al.'s code, the frozen trunk's statistics follow the stream. With evaluation they stay
# fixed, which is faster, as each image's features are then computed once.
batch_norm: ${by_budget:evaluation,{paper:training}}
