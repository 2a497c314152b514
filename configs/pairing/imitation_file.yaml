# @package data
# Your own episodes, as npz. See docs/data-files.md.
_target_: ebmlab.data.EpisodesFile
path: ???
demonstrations: null # every episode that is not held out
validation_share: 0.2
test_share: 0.2
split_seed: 0
split_by: content # a hash of each episode decides whether it is held out; position gives exact shares
clip_actions: false
environment: null # a Gymnasium id, for rollouts
horizon: null
