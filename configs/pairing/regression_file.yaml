# @package data
# Your own table with a numeric target: CSV, ARFF or npz. See docs/regression.md.
_target_: ebmlab.data.RegressionFile
path: ???
target: null  # the name of the column to predict; by default the last one
test_path: null
test_share: null  # 0.2 when there is no test_path
format: null
decimal: null
nominal: []
ignore: []
