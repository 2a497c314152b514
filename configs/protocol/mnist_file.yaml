# @package _global_
defaults:
  - mnist_cifar10
