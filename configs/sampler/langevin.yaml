_target_: ebmlab.sampling.Langevin
steps: ${by_budget:60,{quick:12,smoke:4}}
step_size: ${by_budget:10,{quick:50,smoke:30}}
noise: 0.005  # With `tied`, the noise is sqrt(2 * step_size).
grad_clip: 0.03
bounds: [-1, 1]
backend: auto  # The other choices are torch, native and compiled.
walls: clamp  # With `reflect`, a chain bounces off the bounds.
schedule: constant  # With linear or geometric, the step size falls along a chain to final_share of its first value.
final_share: 0.1
