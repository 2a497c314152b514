defaults: [shared/multilabel@_here_, _self_]

title: "Blondel et al.: multilabel energies, test accuracy per label in %"
group: papers
question: Which energy predicts sets of labels best? (Blondel et al.)

rows:
  - {name: "Unary, linear", overrides: [energy=linear]}
  - {name: "Unary, ReLU network", overrides: [energy=unary]}
  - {name: Pairwise, overrides: [energy=pairwise]}
  - {name: SPEN, overrides: [energy=spen]}
  - {name: Input-concave SPEN, overrides: [energy=concave_spen]}
  - {name: Constant, overrides: [energy=constant]}
  - {name: Logistic regression, overrides: [energy=logistic_regression]}
  - {name: Extra trees, overrides: [energy=extra_trees]}

published:
  values:
    "Unary, linear": {yeast: 79.76, scene: 89.14, mediamill: 96.84, birds: 86.47, emotions: 78.22, cal500: 85.67}
    "Unary, ReLU network": {yeast: 80.03, scene: 91.35, mediamill: 96.91, birds: 91.74, emotions: 79.79, cal500: 86.25}
    Pairwise: {yeast: 80.19, scene: 91.58, mediamill: 96.95, birds: 91.55, emotions: 80.56, cal500: 85.73}
    SPEN: {yeast: 79.99, scene: 91.24, mediamill: 96.68, birds: 91.41, emotions: 79.35, cal500: 86.25}
    Input-concave SPEN: {yeast: 80.00, scene: 90.64, mediamill: 96.95, birds: 91.77, emotions: 79.73, cal500: 86.35}

# There is a claim for each published difference that is positive.
claims:
  - {row: Pairwise, baseline: "Unary, ReLU network", column: yeast, by: 0.16}
  - {row: Pairwise, baseline: "Unary, ReLU network", column: scene, by: 0.23}
  - {row: Pairwise, baseline: "Unary, ReLU network", column: mediamill, by: 0.04}
  - {row: Pairwise, baseline: "Unary, ReLU network", column: emotions, by: 0.77}
