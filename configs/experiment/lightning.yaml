# @package _global_
# Your own LightningModule and DataModule. Add their arguments with a +, as in +experiment.lr=0.01.
experiment:
  _target_: ???
data:
  _target_: null  # null uses the module's own loaders
evaluation:
  split: null  # test or validation; null means test if the module has a test_step
