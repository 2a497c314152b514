# @package _global_
# This gives a first answer on two cores. It may change any of the paper's settings, and the report lists the changes.
budget: quick
