_target_: ebmlab.continual.QuadraticEnergy
filters: ${by_budget:448,{quick:128,smoke:4}}
patch_size: 5
grid: 3  # pooling regions a side
threshold: 0.7
ridge: ${by_backbone:0.005,0.1}  # as a share of the mean variance
