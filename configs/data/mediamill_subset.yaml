# This subset has 2,000 of mediamill's 43,907 rows. Its scores cannot be compared with published ones.
_target_: ebmlab.data.Mulan
name: mediamill_subset
drop_unlabelled: true
standardise: true
urls: null  # To download from elsewhere, list mirrors of the publisher's data folder.
