_target_: ebmlab.data.BundledDigits
