# Langevin with its noise tied to the step, so that it targets exp(-E) within the data's bounds.
_target_: ebmlab.sampling.Langevin
steps: ${by_budget:24,{smoke:2}}
step_size: 0.01
noise: tied
walls: reflect
schedule: constant  # or linear, geometric: the step falls to final_share of itself along each chain
final_share: 0.1
backend: auto
