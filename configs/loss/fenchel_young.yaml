_target_: ebmlab.fenchel_young.FenchelYoungLoss
