_target_: ebmlab.fenchel_young.PairwiseEnergy
hidden: ${oc.select:experiment.hidden,null}  # null is min(100, features / 3), and auto goes by the labels
rank: 1
omega: gini  # or shannon
solver: auto  # or coordinate_ascent, projected_gradient
iterations: 100
tolerance: 1e-3
