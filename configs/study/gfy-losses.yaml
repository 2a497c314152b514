defaults: [shared/multilabel@_here_, _self_]

title: "Blondel et al.: losses of the pairwise model, test accuracy per label in %"
group: papers
question: Does the Fenchel-Young loss beat three other losses? (Blondel et al.)

rows:
  - {name: Energy, overrides: [loss=energy]}
  - {name: Cross-entropy, overrides: [loss=cross_entropy]}
  - {name: Generalized perceptron, overrides: [loss=perceptron]}
  - {name: Generalized Fenchel-Young, overrides: [loss=fenchel_young]}
  - {name: Constant, overrides: [energy=constant]}
  - {name: Logistic regression, overrides: [energy=logistic_regression]}
  - {name: Extra trees, overrides: [energy=extra_trees]}

published:
  values:
    Energy: {yeast: 42.35, scene: 33.02, mediamill: 40.92, birds: 14.29, emotions: 55.50, cal500: 39.27}
    Cross-entropy: {yeast: 79.00, scene: 90.78, mediamill: 96.77, birds: 91.56, emotions: 78.08, cal500: 85.89}
    Generalized perceptron: {yeast: 68.36, scene: 89.33, mediamill: 93.24, birds: 88.92, emotions: 66.34, cal500: 80.11}
    Generalized Fenchel-Young: {yeast: 80.19, scene: 91.58, mediamill: 96.95, birds: 91.55, emotions: 80.56, cal500: 85.73}

# There is a claim for each published difference that is positive.
claims:
  - {row: Generalized Fenchel-Young, baseline: Energy, column: yeast, by: 37.84}
  - {row: Generalized Fenchel-Young, baseline: Energy, column: scene, by: 58.56}
  - {row: Generalized Fenchel-Young, baseline: Energy, column: mediamill, by: 56.03}
  - {row: Generalized Fenchel-Young, baseline: Energy, column: birds, by: 77.26}
  - {row: Generalized Fenchel-Young, baseline: Energy, column: emotions, by: 25.06}
  - {row: Generalized Fenchel-Young, baseline: Energy, column: cal500, by: 46.46}
  - {row: Generalized Fenchel-Young, baseline: Cross-entropy, column: yeast, by: 1.19}
  - {row: Generalized Fenchel-Young, baseline: Cross-entropy, column: scene, by: 0.80}
  - {row: Generalized Fenchel-Young, baseline: Cross-entropy, column: mediamill, by: 0.18}
  - {row: Generalized Fenchel-Young, baseline: Cross-entropy, column: emotions, by: 2.48}
  - {row: Generalized Fenchel-Young, baseline: Generalized perceptron, column: yeast, by: 11.83}
  - {row: Generalized Fenchel-Young, baseline: Generalized perceptron, column: scene, by: 2.25}
  - {row: Generalized Fenchel-Young, baseline: Generalized perceptron, column: mediamill, by: 3.71}
  - {row: Generalized Fenchel-Young, baseline: Generalized perceptron, column: birds, by: 2.63}
  - {row: Generalized Fenchel-Young, baseline: Generalized perceptron, column: emotions, by: 14.22}
  - {row: Generalized Fenchel-Young, baseline: Generalized perceptron, column: cal500, by: 5.62}

figures:
  - kind: trend
    name: accuracy
    rows: [Energy, Cross-entropy, Generalized perceptron, Generalized Fenchel-Young, Constant]
    columns: [yeast, scene, birds, emotions, cal500]
