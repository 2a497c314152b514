# @package _global_
defaults:
  - continual_file
