# @package data
# Your own points, as CSV or npy. See docs/swiss-roll.md.
_target_: ebmlab.data.PointsFile
path: ???
columns: null  # the names of two, if the file has more
box: null  # [left, right, bottom, top]; by default the points' range and a sixth more each way
decimal: null
split_by: content  # a hash of each point decides whether it is held out; position gives exact shares
