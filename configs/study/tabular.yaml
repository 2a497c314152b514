title: Finding outliers in nine ADBench tables, by AUROC
group: beyond
question: Does an energy find outliers in a table better than nearest neighbours?
base: [experiment=tabular, data=adbench]
seeds: {smoke: 1, quick: 3, standard: 3, paper: 3}

rows:
  - {name: Energy, overrides: [energy=table_ensemble]}
  - {name: Nearest neighbours, overrides: [energy=nearest_neighbours]}
  - {name: IsolationForest, overrides: [energy=isolation_forest]}
  - {name: Gaussian mixture, overrides: [energy=gaussian_mixture]}

columns:
  - {name: annthyroid, metric: auroc, overrides: &annthyroid [data.name=annthyroid]}
  - {name: cardio, metric: auroc, overrides: &cardio [data.name=cardio]}
  - {name: fault, metric: auroc, overrides: &fault [data.name=fault]}
  - {name: ionosphere, metric: auroc, overrides: &ionosphere [data.name=ionosphere]}
  - {name: magic_gamma, metric: auroc, overrides: &magic_gamma [data.name=magic_gamma]}
  - {name: pageblocks, metric: auroc, overrides: &pageblocks [data.name=pageblocks]}
  - {name: satellite, metric: auroc, overrides: &satellite [data.name=satellite]}
  - {name: vowels, metric: auroc, overrides: &vowels [data.name=vowels]}
  - {name: wilt, metric: auroc, overrides: &wilt [data.name=wilt]}
  - {name: annthyroid time, label: annthyroid, metric: training_core_seconds, overrides: *annthyroid, page_only: true}
  - {name: cardio time, label: cardio, metric: training_core_seconds, overrides: *cardio, page_only: true}
  - {name: fault time, label: fault, metric: training_core_seconds, overrides: *fault, page_only: true}
  - {name: ionosphere time, label: ionosphere, metric: training_core_seconds, overrides: *ionosphere, page_only: true}
  - {name: magic_gamma time, label: magic_gamma, metric: training_core_seconds, overrides: *magic_gamma, page_only: true}
  - {name: pageblocks time, label: pageblocks, metric: training_core_seconds, overrides: *pageblocks, page_only: true}
  - {name: satellite time, label: satellite, metric: training_core_seconds, overrides: *satellite, page_only: true}
  - {name: vowels time, label: vowels, metric: training_core_seconds, overrides: *vowels, page_only: true}
  - {name: wilt time, label: wilt, metric: training_core_seconds, overrides: *wilt, page_only: true}

notes:
  - >-
    Each table has one fixed split, by a hash of each row. Half of the normal rows train. The test rows are a third of
    the normal rows and two thirds of the outliers, and all other rows were set aside for validation. Seeds change only
    the models, so the SEM leaves out the sampling of test rows.
  - >-
    The energy has its defaults, which were fixed before any test row was scored. They are the best of 16 settings by
    the mean AUROC on the nine tables' validation rows, with one seed each. Those trials also chose the form of the model
    and of its score. So the test rows are new to it, but the tables are not.
  - >-
    The baselines get standardised columns, and also train on the tenth of the training rows that the energy holds out.
    Nearest neighbours scores by the mean distance to five rows. It and IsolationForest were not tuned. The mixture has 1,
    4 or 16 components, whichever is likeliest on that tenth, and its added variance is the better of 0.001 and 0.03 on
    the validation rows.
