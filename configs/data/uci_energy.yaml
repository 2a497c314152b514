_target_: ebmlab.data.UciRegression
name: energy
split_number: 0  # one of the 20 usual splits, from 0 to 19
