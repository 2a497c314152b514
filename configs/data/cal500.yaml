# No split is published, so a fixed 20% of the rows are the test set.
_target_: ebmlab.data.Mulan
name: cal500
drop_unlabelled: true
standardise: true
urls: null  # To download from elsewhere, list mirrors of the publisher's data folder.
