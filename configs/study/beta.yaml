# This study works with any experiment, as in: ebmlab reproduce beta experiment=multilabel
title: "Does diversity help? Five regularisers on experiment=${experiment.name}, from no effect to harm"
group: controls
question: Does any of five diversity regularisers help, at any strength?
base: [experiment=toy]
seeds: {smoke: 1, quick: 3, standard: 10, paper: 10}

rows:
  - {name: Spread (the paper's), overrides: [regulariser=spread]}
  - {name: Scale-free spread, overrides: [regulariser=scale_free], by_column: &plain {β = 0: [regulariser=spread]}}
  - {name: Repelling term, overrides: [regulariser=repelling], by_column: *plain}
  - {name: Decorrelation, overrides: [regulariser=decorrelation], by_column: *plain}
  - {name: Variance-covariance, overrides: [regulariser=variance_covariance], by_column: *plain}

# A column that names no metric shows the experiment's first.
columns:
  - {name: Negative β (ratio 0.1), gradient_ratio: -0.1}
  - {name: β = 0, overrides: [beta=0]}
  - {name: Ratio 0.0001, gradient_ratio: 1e-4}
  - {name: Ratio 0.001, gradient_ratio: 0.001}
  - {name: Ratio 0.01, gradient_ratio: 0.01}
  - {name: Ratio 0.1, gradient_ratio: 0.1}
  - {name: Ratio 1, gradient_ratio: 1}
  - {name: Ratio 100, gradient_ratio: 100}

contrasts: {column: β = 0}

figures:
  - kind: sweep
    name: sweep
    against: beta
    panels: [[], [diversity], [gradient_ratio]]
    x_label: β

notes:
  - >-
    A column names the gradient ratio, the regulariser's gradient over the loss's, that its β would give
    if training went as at β = 0. One pilot run for each row measures that. The figure has the values of β,
    and the ratios that they really gave.
  - >-
    A negative β works against diversity. If it helps as much as a positive one, diversity is not the reason.
