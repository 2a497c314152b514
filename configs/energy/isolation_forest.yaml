# A baseline for experiment=tabular, with scikit-learn's defaults.
_target_: ebmlab.tabular.baselines.IsolationForestBaseline
trees: ${by_budget:100,{smoke:5}}
