title: Does a β that is large enough to act help recipe=stable?
group: beyond
question: Does a β that is large enough to act help the stable image energy?
base:
  - experiment=mnist
  - recipe=stable
  - experiment.steps='${by_budget:12000,{quick:800,smoke:12}}'
  - energy.blur='${by_budget:${loss.blur},{smoke:10.0}}'  # Otherwise an untrained energy draws only one image.
  - evaluation.long_samples='${by_budget:1000,{quick:128,smoke:80}}'
seeds: {smoke: 1, quick: 3, standard: 3, paper: 3}

rows:
  - {name: EBM, overrides: [beta=0]}
  - {name: β = 1e-9, overrides: [beta=1e-9]}

placebo: EBM

columns:
  - name: FID
    label: FID (${evaluation.extractor})
    metric: fid_${evaluation.extractor}
  - name: FID at 10×
    metric: fid_${evaluation.extractor}_10x
  - {name: Diversity ϑ, metric: diversity}
  - {name: Gradient ratio, metric: gradient_ratio}

# What is claimed here is ours, and not the paper's.
claims:
  - {row: β = 1e-9, baseline: EBM, column: FID, by: 0}

figures:
  - {kind: curves, name: curves, title: Training, curves: [loss, diversity, gradient_ratio]}

notes:
  - >-
    β was chosen from the gradient ratio of a pilot run, to be about 0.002 of the loss's gradient. No score played a
    part. The features are those of the noisy images that the loss denoises.
