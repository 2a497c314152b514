title: Telling a model's samples from real rows with boosted trees, by AUROC
group: beyond
question: Do an energy's rows look more real than a Gaussian mixture's?
base: [experiment=tabular, data=adbench]
seeds: {smoke: 1, quick: 3, standard: 3, paper: 3}

rows:
  - {name: Energy, overrides: [energy=table_ensemble]}
  - {name: Gaussian mixture, overrides: [energy=gaussian_mixture]}

columns:
  - {name: annthyroid, metric: sample_detection, overrides: [data.name=annthyroid]}
  - {name: cardio, metric: sample_detection, overrides: [data.name=cardio]}
  - {name: fault, metric: sample_detection, overrides: [data.name=fault]}
  - {name: ionosphere, metric: sample_detection, overrides: [data.name=ionosphere]}
  - {name: magic_gamma, metric: sample_detection, overrides: [data.name=magic_gamma]}
  - {name: pageblocks, metric: sample_detection, overrides: [data.name=pageblocks]}
  - {name: satellite, metric: sample_detection, overrides: [data.name=satellite]}
  - {name: vowels, metric: sample_detection, overrides: [data.name=vowels]}
  - {name: wilt, metric: sample_detection, overrides: [data.name=wilt]}

notes:
  - >-
    These are the runs of the study tabular. Fifty rounds of boosted trees are cross-validated in three folds, on up to
    2,000 normal test rows and as many samples. At 50 they cannot tell the two apart, and at 100 they always can.
  - >-
    The samples of both models are clipped to the training range, rounded, and moved to nearby common values in the
    same way. No setting was chosen by this metric.
