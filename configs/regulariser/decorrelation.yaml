_target_: ebmlab.diversity.Decorrelation
