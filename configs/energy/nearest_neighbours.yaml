# A baseline for experiment=tabular: the mean distance to the nearest training rows.
_target_: ebmlab.tabular.baselines.NeighboursBaseline
neighbours: 5
