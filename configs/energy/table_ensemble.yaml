# These are also the defaults of EnergyDensity.
_target_: ebmlab.tabular.TableEnergy
members: 4  # each with its own order of the columns
width: ${by_budget:128,{smoke:8}}
blocks: 1
components: 2  # of the density of each number
dropout: 0.1
noise: 0.01  # the finest detail that is resolved, in standard deviations of a column
