_target_: ebmlab.sampling.Langevin
steps: ${by_budget:60,{quick:12,smoke:4}}
step_size: ${by_budget:10,{quick:50,smoke:30}}
noise: 0.005  # or tied, for sqrt(2 * step_size)
grad_clip: 0.03
bounds: [-1, 1]
backend: auto  # or torch, native, compiled
walls: clamp  # or reflect, which folds a chain back into the bounds
schedule: constant  # or linear, geometric: the step size falls to final_share of itself
final_share: 0.1
