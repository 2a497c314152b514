# A baseline for experiment=tabular, with scikit-learn's defaults.
_target_: ebmlab.tabular.IsolationForestBaseline
trees: ${by_budget:100,{smoke:5}}
