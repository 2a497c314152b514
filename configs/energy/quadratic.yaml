_target_: ebmlab.continual.QuadraticEnergy
filters: ${by_budget:448,{quick:128,smoke:4}}
patch_size: 5
grid: 3  # pooling regions a side
threshold: 0.7
ridge: auto  # chosen after each task from the training images so far, or a multiple of the mean variance
random_features: 0  # with a backbone, the width of a frozen, random ReLU layer after it; 0 is none
