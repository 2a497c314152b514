_target_: ebmlab.sampling.Hmc
steps: ${by_budget:4,{smoke:2}}
leapfrog_steps: ${by_budget:6,{smoke:2}}
step_size: 0.15
jitter: 0.2  # Each proposal's step size varies at random by up to this fraction.
schedule: constant  # With linear or geometric, the step size falls along a chain to final_share of its first value.
final_share: 0.1
