# @package _global_
# Each run takes seconds, and only checks that everything works. Its scores mean nothing.
budget: smoke
