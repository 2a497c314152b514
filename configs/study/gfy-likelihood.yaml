title: "Is it the energy or the loss? Exact match of the likeliest label set, and accuracy per label, in %"
group: controls
question: Does the pairwise energy help if it is trained by exact likelihood?

base: [experiment=multilabel, evaluation.mode=true]
seeds: {smoke: 1, quick: 3, standard: 3, paper: 3}

rows:
  - {name: Unary, overrides: [energy=unary]}
  - {name: Pairwise, overrides: [energy=pairwise]}
  - {name: "Unary, likelihood", overrides: [energy=unary, loss=likelihood]}
  - {name: "Pairwise, likelihood", overrides: [energy=pairwise, loss=likelihood]}

columns:
  - {name: synthetic exact, metric: mode_subset_accuracy, overrides: &count [data=synthetic_count]}
  - {name: scene exact, metric: mode_subset_accuracy, overrides: &scene [data=scene, evaluation.folds=5]}
  - {name: emotions exact, metric: mode_subset_accuracy, overrides: &emotions [data=emotions, evaluation.folds=5]}
  - {name: scene, metric: accuracy, overrides: *scene}
  - {name: emotions, metric: accuracy, overrides: *emotions}
  - {name: synthetic Bayes exact, metric: bayes_subset_accuracy, overrides: *count}

# What is claimed here is ours, and not the paper's.
claims:
  - {row: "Pairwise, likelihood", baseline: "Unary, likelihood", column: synthetic exact, by: 0}
  - {row: "Pairwise, likelihood", baseline: "Unary, likelihood", column: scene exact, by: 0}
  - {row: "Pairwise, likelihood", baseline: "Unary, likelihood", column: emotions exact, by: 0}

contrasts: {row: Unary}

notes:
  - >-
    The first two rows have the paper's Fenchel-Young loss. The others maximise the exact likelihood of
    P(y) ∝ exp Φ(v, y), which the paper does not. Exact match is of the label set with the largest Φ. Accuracy per
    label is at p > 0.5, and chooses the learning rate and L2.
  - >-
    In the synthetic task, six noisy labels are coupled so that about two are on. Each seed draws its own energy,
    2,000 training rows and 1,000 test rows. It was designed on other seeds. Bayes is the best possible predictor on
    the same rows, by enumeration.
  - >-
    scene and emotions are the real sets with few enough labels to enumerate in training. They are cross-validated
    three times, which takes about 7 core-minutes beyond the runs that gfy-pairwise shares.
