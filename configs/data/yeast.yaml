_target_: ebmlab.data.Mulan
name: yeast
drop_unlabelled: true
standardise: true
urls: null  # To download from elsewhere, list mirrors of the publisher's data folder.
