_target_: ebmlab.fenchel_young.UnaryEnergy
hidden: ${oc.select:experiment.hidden,null}  # null is min(100, features / 3), and auto goes by the labels
omega: gini  # or shannon
