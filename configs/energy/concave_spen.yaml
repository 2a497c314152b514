_target_: ebmlab.fenchel_young.ConcaveSpenEnergy
hidden: ${oc.select:experiment.hidden,null}  # null is min(100, features / 3), and auto goes by the labels
prior_hidden: 16
omega: gini  # or shannon
iterations: 100
tolerance: 1e-3
