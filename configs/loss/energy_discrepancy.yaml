_target_: ebmlab.losses.EnergyDiscrepancy
noise: 1.0
contrasts: 4
stabiliser: 1.0
