# ebmlab cannot download this set. docs/data-files.md says which files to put where.
_target_: ebmlab.data.Mulan
name: mediamill
drop_unlabelled: true
standardise: true
