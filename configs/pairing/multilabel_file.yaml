# @package _global_
# Your own multilabel data: ARFF, LIBSVM, CSV or npz. See docs/data-files.md.
data:
  _target_: ebmlab.data.MultilabelFile
  path: ???
  labels: null # a count of last columns, a list of names, or a Mulan XML file
  test_path: null
  test_share: null # 0.2 when there is no test_path
  split_by: content # a hash of each row decides whether it is held out; position gives exact shares
  drop_unlabelled: false
  standardise: true
  standardise_sparse: false # true also divides 0/1 and mostly-zero columns by their deviation
  format: null
  decimal: null
  nominal: []
  ignore: []

experiment:
  hidden: auto
