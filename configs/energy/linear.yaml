_target_: ebmlab.fenchel_young.LinearEnergy
omega: gini  # or shannon
