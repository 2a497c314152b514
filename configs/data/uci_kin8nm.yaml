_target_: ebmlab.data.UciRegression
name: kin8nm
split_number: 0  # This selects one of the 20 standard splits, from 0 to 19.
