base: [experiment=multilabel]
seeds: {smoke: 1, quick: 3, standard: 3, paper: 3}
floor: Constant

columns:
  - {name: yeast, metric: accuracy, overrides: [data=yeast]}
  - {name: scene, metric: accuracy, overrides: [data=scene]}
  - {name: mediamill, metric: accuracy, overrides: [data=mediamill], optional: true}
  - {name: birds, metric: accuracy, overrides: [data=birds]}
  - {name: emotions, metric: accuracy, overrides: [data=emotions]}
  - {name: cal500, metric: accuracy, overrides: [data=cal500]}
  - {name: mediamill_subset, metric: accuracy, overrides: [data=mediamill_subset], optional: true}

published:
  source: Blondel et al., Learning Energy Networks with Generalized Fenchel-Young Losses, arXiv 2205.09589, slides

notes:
  - >-
    We had the paper's slides, which give these figures but not the training protocol. The protocol is our
    reconstruction, so a verdict is about that.
  - >-
    Each run chooses its learning rate and L2 on held-out training rows, then is fitted again on all of
    them. Intervals cover both the seeds and the sampling of test rows. The CSV of single seeds has micro
    and macro F1 and subset accuracy. Macro F1 leaves out labels that are neither on nor predicted.
  - >-
    Rows with no label are dropped, as the paper's figures imply: on birds as distributed, predicting
    nothing scores 94.90.
  - >-
    cal500 has no official split, so ours (80/20) is not the paper's. mediamill_subset is 2,000 of
    mediamill's 43,907 rows, and compares with no published figure.
