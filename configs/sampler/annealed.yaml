# This sampler goes with loss=multiscale. Its training chains start near the data, so they need no annealing.
_target_: ebmlab.sampling.AnnealedLangevin
steps: ${by_budget:4,{smoke:2}}
step_size: 1.0  # A step size of blur² is a full denoising step.
blur: ${oc.select:loss.blur,1.0}
denoising: 3  # The pictures of the replay buffer are denoised with this many steps.
