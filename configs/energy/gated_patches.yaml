_target_: ebmlab.continual.GatedPatchEnergy
filters: ${by_budget:448,{quick:128,smoke:4}}
patch_size: 5
grid: 3  # pooling regions a side
threshold: 0.7
width: 256
