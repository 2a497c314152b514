# @package _global_
# The paper's settings, with shorter runs or fewer seeds.
budget: standard
