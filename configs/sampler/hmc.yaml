_target_: ebmlab.sampling.Hmc
steps: ${by_budget:4,{smoke:2}}
leapfrog_steps: ${by_budget:6,{smoke:2}}
step_size: 0.15
jitter: 0.2  # the share by which each proposal's step varies
schedule: constant  # or linear, geometric: the step falls to final_share of itself along each chain
final_share: 0.1
