# These are also the defaults of EnergyRegressor.
_target_: ebmlab.regression.RegressionEnergy
members: 4
width: ${by_budget:64,{smoke:8}}
blocks: 2
components: 2  # of each member's flexible head
bins: 8  # the linear pieces of each component's energy
dropout: 0.3
