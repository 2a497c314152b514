# @package _global_
# This reads your own labelled images, as npz or a folder for each class. See docs/classes.md.
defaults:
  - images_cifar10

data:
  _target_: ebmlab.data.LabelledImageFile
  path: ???
  size: 32  # images in folders are scaled and cropped to this
  test_share: 0.2  # held out if the data has no test images of its own
  split_by: content  # a hash of each image decides whether it is held out; position gives exact shares
  background: white  # or black, or grey: what shows through transparent pixels
  pixel_range: null  # [black, white], where the values do not show it
  frames: null  # first or all, for files with several frames or pages
