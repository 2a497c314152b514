# A baseline for experiment=regression. It needs the ngboost extra.
_target_: ebmlab.regression.NgboostBaseline
rounds: ${by_budget:500,{smoke:3}}  # at most; the best number on the validation rows is kept
learning_rate: 0.04
patience: 30
max_rows: 2000  # on a larger table, each round sees a random sample of this many rows
