title: "Controls for Table 1: does the regulariser do more than rounding does?"
group: controls
question: Does the regulariser change an MNIST model more than rounding does?
base: [experiment=mnist]
seeds: {smoke: 1, quick: 3, standard: 3, paper: 3}

rows:
  - {name: EBM, overrides: [beta=0]}
  - {name: "β = 1e-13, dataset_sum", overrides: [beta=1e-13, regulariser.reading=dataset_sum]}
  - {name: "β = 1e-11, dataset_sum", overrides: [beta=1e-11, regulariser.reading=dataset_sum]}

placebo: EBM

columns:
  - name: FID
    label: FID (${evaluation.extractor})
    metric: fid_${evaluation.extractor}
  - name: Buffer FID
    metric: fid_${evaluation.extractor}_buffer
  - {name: Diversity ϑ, metric: diversity}
  - {name: Gradient ratio, metric: gradient_ratio}

contrasts: {row: EBM, columns: [FID]}

figures:
  - {kind: distance, name: distance, baseline: EBM, title: How far paired runs drift apart}
  - {kind: images, name: samples, image: samples, title: Samples from fresh chains}
  - {kind: curves, name: curves, title: Training, curves: [loss, diversity, gradient_ratio]}

notes:
  - >-
    dataset_sum is the paper's equation as written, which sums over the training set. On MNIST it is 469
    times Table 1's batch_sum.
