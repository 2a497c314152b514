_target_: ebmlab.continual.OnlineEwc
strength: 100
decay: 1
samples: ${by_budget:200,{quick:50,smoke:2}}  # The Fisher information is estimated from this many images.
