# These are 25 human demonstrations of the Adroit hand opening a door.
_target_: ebmlab.data.DoorDemonstrations
demonstrations: null  # With null, training uses every episode that is not held out.
validation_share: 0.2
test_share: 0.2
split_seed: 0
urls: null  # To download from elsewhere, list mirrors of the publisher's pickle file.
