# This is Langevin dynamics with its noise tied to the step size, so that it targets exp(-E) within the data's bounds.
_target_: ebmlab.sampling.Langevin
steps: ${by_budget:24,{smoke:2}}
step_size: 0.01
noise: tied
walls: reflect
schedule: constant  # With linear or geometric, the step size falls along a chain to final_share of its first value.
final_share: 0.1
backend: auto
