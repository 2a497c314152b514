# @package _global_
# This follows the paper's protocol at full length.
budget: paper
