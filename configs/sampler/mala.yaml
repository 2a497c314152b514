_target_: ebmlab.sampling.Mala
steps: ${by_budget:24,{smoke:2}}
step_size: 0.03
schedule: constant  # With linear or geometric, the step size falls along a chain to final_share of its first value.
final_share: 0.1
