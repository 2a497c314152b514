title: "A single claim of Table 2: boundary-aware CIFAR-10, final accuracy in %"
group: controls
question: Does Table 2's gain on CIFAR-10 appear with 2,000 steps a task?
base:
  - experiment=continual
  - data=cifar10
  - experiment.class_order=natural
  - experiment.aware_steps='${by_budget:2000,{standard:250,quick:800,smoke:2}}'
seeds: {smoke: 1, quick: 2, standard: 3, paper: 6}
planned: {paper: 3}

rows:
  - {name: EBM, overrides: [beta=0]}
  - {name: β = 1e-12, overrides: [beta=1e-12]}

columns:
  - {name: Aware CIFAR-10, metric: accuracy}
  - {name: Diversity ϑ, metric: diversity}
  - {name: Gradient ratio, metric: gradient_ratio}

published:
  source: Laakom et al., On Feature Diversity in Energy-Based Models, arXiv 2306.01489, Table 2
  values:
    EBM: {Aware CIFAR-10: [39.15, 0.86]}
    β = 1e-12: {Aware CIFAR-10: [40.64, 0.79]}

claims:
  - {row: β = 1e-12, baseline: EBM, column: Aware CIFAR-10, by: 1.49}

figures:
  - kind: curves
    name: accuracy
    title: Accuracy over the tasks seen so far
    curves: [accuracy]
    against: tasks_seen

notes:
  - The paper has 10 seeds. At the paper budget a task has 2,000 steps, as in Li et al.'s script.
  - At the paper budget, three seeds were added after the first three were inconclusive.
  - There is no placebo row, so nothing here shows how far rounding alone moves the accuracy.
