# A small table that comes with scikit-learn, for experiment=tabular. The malignant cases are the outliers.
_target_: ebmlab.data.BreastCancer
