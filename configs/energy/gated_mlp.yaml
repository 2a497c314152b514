_target_: ebmlab.continual.GatedMlpEnergy
width: 400
depth: 1  # Li et al. use 2 without task boundaries
