title: "Does the pairwise energy help? Accuracy per label, exact match and micro F1 in %, cross-validated"
group: controls
question: Does the pairwise energy help under cross-validation, or with known couplings?

base: [experiment=multilabel]
seeds: {smoke: 1, quick: 3, standard: 3, paper: 3}

rows:
  - {name: Unary, overrides: [energy=unary]}
  - {name: Pairwise, overrides: [energy=pairwise]}

columns:
  - {name: yeast, metric: accuracy, overrides: &yeast [data=yeast, evaluation.folds=5, evaluation.mode=true]}
  - {name: scene, metric: accuracy, overrides: &scene [data=scene, evaluation.folds=5, evaluation.mode=true]}
  - {name: emotions, metric: accuracy, overrides: &emotions [data=emotions, evaluation.folds=5, evaluation.mode=true]}
  - {name: birds, metric: accuracy, overrides: &birds [data=birds, evaluation.folds=5]}
  - {name: cal500, metric: accuracy, overrides: &cal500 [data=cal500, evaluation.folds=5]}
  - {name: mediamill_subset, metric: accuracy, overrides: &mediamill_subset [data=mediamill_subset, evaluation.folds=5], optional: true}
  - {name: yeast exact, metric: subset_accuracy, overrides: *yeast}
  - {name: scene exact, metric: subset_accuracy, overrides: *scene}
  - {name: emotions exact, metric: subset_accuracy, overrides: *emotions}
  - {name: birds exact, metric: subset_accuracy, overrides: *birds}
  - {name: mediamill_subset exact, metric: subset_accuracy, overrides: *mediamill_subset, optional: true}
  - {name: yeast F1, metric: micro_f1, overrides: *yeast}
  - {name: scene F1, metric: micro_f1, overrides: *scene}
  - {name: emotions F1, metric: micro_f1, overrides: *emotions}
  - {name: birds F1, metric: micro_f1, overrides: *birds}
  - {name: cal500 F1, metric: micro_f1, overrides: *cal500}
  - {name: mediamill_subset F1, metric: micro_f1, overrides: *mediamill_subset, optional: true}
  - {name: synthetic, metric: accuracy, overrides: &coupled [data=synthetic_varying]}
  - {name: synthetic exact, metric: subset_accuracy, overrides: *coupled}
  - {name: synthetic uncoupled, metric: accuracy, overrides: [data=synthetic_varying, data.strength=0]}
  - {name: synthetic Bayes, metric: bayes_accuracy, overrides: *coupled}
  - {name: synthetic Bayes exact, metric: bayes_subset_accuracy, overrides: *coupled}

published:
  source: Blondel et al., Learning Energy Networks with Generalized Fenchel-Young Losses, arXiv 2205.09589, slides
  values:
    Unary: {yeast: 80.03, scene: 91.35, emotions: 79.79}
    Pairwise: {yeast: 80.19, scene: 91.58, emotions: 80.56}
  metrics: {yeast: [], scene: [], emotions: []}  # The paper's figures are for a fixed split, with fewer training rows.

# The claims are the published gains on the data sets that we have, and a positive control.
claims:
  - {row: Pairwise, baseline: Unary, column: yeast, by: 0.16}
  - {row: Pairwise, baseline: Unary, column: scene, by: 0.23}
  - {row: Pairwise, baseline: Unary, column: emotions, by: 0.77}
  - {row: Pairwise, baseline: Unary, column: synthetic, by: 0}

contrasts: {row: Unary}

notes:
  - >-
    Both rows have the same hidden layer, the Fenchel-Young loss and our reconstruction of the paper's protocol.
    A label is on when p > 0.5. In every fold, the learning rate and L2 are chosen afresh, by accuracy per label.
  - >-
    The synthetic columns are not cross-validated: each seed draws its own energy, 2,000 training rows and 1,000
    test rows. The labels are nearly a function of x, from a rank-one pairwise energy, so this is the positive
    control. It was designed on other seeds. Uncoupled is the same without the pairwise term, and Bayes is the best
    possible predictor on the same rows, by enumeration.
  - >-
    Three repeats of five folds are what about 20 core-minutes allow. The size of a data set sets most of the
    interval, so no number of repeats would narrow it by much more than a fifth.
  - >-
    cal500 has 174 labels, so its exact match is left out. mediamill_subset is 2,000 of mediamill's 43,907 rows.
    The CSV of single seeds also has macro F1.
