title: "Figure 2 of Laakom et al.: the Swiss roll"
group: papers
question: Does the regulariser improve the fit to a Swiss roll? (Laakom et al., Figure 2)
base: [experiment=swiss_roll]
seeds: {smoke: 2, quick: 3, standard: 10, paper: 10}

rows:
  - {name: EBM, overrides: [beta=0]}
  - {name: Regularised, overrides: [beta=1e-12]}

columns:
  - {name: JS distance, metric: js_distance}
  - {name: Floor JS, metric: js_distance_floor}
  - {name: Log-likelihood, metric: log_likelihood}
  - {name: Diversity ϑ, metric: diversity}
  - {name: Gradient ratio, metric: gradient_ratio}

published:
  source: Laakom et al., On Feature Diversity in Energy-Based Models, arXiv 2306.01489, Figure 2
  values:
    EBM: {JS distance: 0.27426}
    Regularised: {JS distance: 0.2733}
  metrics: {JS distance: []}

claims:
  - {row: Regularised, baseline: EBM, column: JS distance, by: 0.35, relative: true}

figures:
  - {kind: fields, name: densities, field: density, reference: truth, title: Kernel density estimates, label: density}
  - kind: fields
    name: energies
    field: energy
    title: The learned energy
    label: minus the log density, in nats
    saturated: 0.4
  - {kind: curves, name: curves, title: Training, curves: [loss, diversity, gradient_ratio]}

notes:
  - >-
    The paper gives no data generator, β, sampler settings, bandwidth, grid or logarithm base, and no error
    bar. So its 0.274 cannot be matched, and the verdict compares relative effects in our reconstruction.
  - >-
    β = 1e-12 is the middle of the three values in the paper's other experiments, and was fixed before any
    regularised run was scored. At 1e-10, a gradient ratio of 0.4%, the features blow up.
