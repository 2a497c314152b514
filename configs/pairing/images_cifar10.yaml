# @package _global_
# The digit classifier cannot read these images, and only `paper` may need a download.
evaluation:
  extractor: ${by_budget:random_conv,{paper:inception}}
