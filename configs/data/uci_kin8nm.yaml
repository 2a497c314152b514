_target_: ebmlab.data.UciRegression
name: kin8nm
split_number: 0  # one of the 20 usual splits, from 0 to 19
