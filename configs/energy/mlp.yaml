_target_: ebmlab.energies.MlpEnergy
width: ${by_budget:1000,{smoke:16}}
depth: 2
activation: relu  # or silu
