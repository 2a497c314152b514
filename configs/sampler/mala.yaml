_target_: ebmlab.sampling.Mala
steps: ${by_budget:24,{smoke:2}}
step_size: 0.03
schedule: constant  # or linear, geometric: the step falls to final_share of itself along each chain
final_share: 0.1
