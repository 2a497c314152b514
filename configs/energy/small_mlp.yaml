_target_: ebmlab.energies.MlpEnergy
width: ${by_budget:64,{smoke:16}}
depth: 3
activation: silu  # or relu
