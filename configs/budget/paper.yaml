# @package _global_
# The paper's protocol.
budget: paper
