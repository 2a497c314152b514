# @package data
# Your own table of numbers and categories: CSV, ARFF or npz. See docs/tabular.md.
_target_: ebmlab.data.TabularFile
path: ???
label: null  # the name of a column that marks known outliers with 1, if there is one
test_path: null
test_share: null  # 0.2 when there is no test_path
format: null
decimal: null
nominal: []
ignore: []
