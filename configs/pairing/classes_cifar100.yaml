# @package _global_
defaults:
  - images_cifar10
