title: Table 1 with the regulariser summed over the training set, as the paper writes it
group: controls
question: Does Table 1 hold if the regulariser is summed over the training set?
base: [experiment=mnist, evaluation.extractor=digits, evaluation.long_samples=null]
seeds: {smoke: 1, quick: 3, standard: 3, paper: 3}

rows:
  - {name: EBM, overrides: [beta=0]}
  - {name: "β = 1e-13, batch_sum", overrides: [beta=1e-13]}
  - {name: "β = 1e-13, dataset_sum", overrides: [beta=1e-13, regulariser.reading=dataset_sum]}
  - {name: "β = 1e-12, dataset_sum", overrides: [beta=1e-12, regulariser.reading=dataset_sum]}
  - {name: "β = 1e-11, dataset_sum", overrides: [beta=1e-11, regulariser.reading=dataset_sum]}

placebo: EBM

columns:
  - {name: FID, label: FID (digits), metric: fid_digits}
  - {name: Buffer FID, metric: fid_digits_buffer}
  - {name: Diversity ϑ, metric: diversity}
  - {name: Gradient ratio, metric: gradient_ratio}

published:
  source: Laakom et al., On Feature Diversity in Energy-Based Models, arXiv 2306.01489, Table 1
  values:
    EBM: {FID: [0.01085, 0.00037]}
    "β = 1e-13, dataset_sum": {FID: [0.00985, 0.00058]}
  metrics: {FID: []}

claims:
  - row: "β = 1e-13, dataset_sum"
    baseline: EBM
    column: FID
    by: 9.2
    relative: true
    paper_metrics: [fid_inception, fid_inception_softmax, fid_inception_timm_softmax, fid_inception_timm_ignite]

contrasts: {row: EBM, columns: [FID]}

figures:
  - {kind: distance, name: distance, baseline: EBM, title: How far paired runs drift apart}
  - {kind: curves, name: curves, title: Training, curves: [diversity, gradient_ratio]}

notes:
  - >-
    dataset_sum is the paper's equation as written. On MNIST it is 469 times Table 1's batch_sum. Only the
    paper's best β gets a verdict.
