# @package _global_
evaluation:
  episodes: ${by_budget:50,{quick:10,smoke:1}}  # each takes about 0.15 s
