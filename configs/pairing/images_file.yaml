# @package _global_
# Your own images, as npz or a folder. They need no labels. See docs/data-files.md.
defaults:
  - images_cifar10

data:
  _target_: ebmlab.data.ImageFile
  path: ???
  size: null  # scale and crop to this; null keeps a shared size of up to 64 pixels, and otherwise means 32
  background: white  # or black, or grey: what shows through transparent pixels
  validation_share: 0.1  # this and the next: held out if the data has no such split of its own
  test_share: 0.1
  split_by: content  # a hash of each image decides whether it is held out; position gives exact shares
  pixel_range: null  # [black, white], where the values do not show it
  frames: null  # first or all, for files with several frames or pages
