# @package _global_
# A first real answer. It may change anything, and the table lists what.
budget: quick
