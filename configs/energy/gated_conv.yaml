_target_: ebmlab.continual.GatedConvEnergy
channels: ${by_budget:32,{quick:8,smoke:2}}
width: ${by_budget:1024,{smoke:16}}
