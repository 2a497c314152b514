_target_: ebmlab.diversity.ScaleFreeSpread
