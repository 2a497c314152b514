# @package _global_
# This keeps the paper's training settings, with shorter runs or fewer seeds.
budget: standard
