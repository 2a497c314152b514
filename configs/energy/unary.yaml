_target_: ebmlab.fenchel_young.UnaryEnergy
hidden: ${oc.select:experiment.hidden,null}  # null is min(100, features / 3)
omega: gini  # or shannon
