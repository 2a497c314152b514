# @package _global_
# Seconds, for tests. Its numbers mean nothing.
budget: smoke
