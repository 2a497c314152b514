title: "The CIFAR-10 gain on fresh seeds, with a placebo: boundary-aware, final accuracy in %"
group: controls
question: Does the gain on CIFAR-10 hold on fresh seeds, beside a placebo?
base:
  - experiment=continual
  - data=cifar10
  - experiment.class_order=natural
  - experiment.aware_steps='${by_budget:2000,{standard:250,quick:800,smoke:2}}'
  - regulariser.reading=batch_sum
seeds: {smoke: 1, quick: 2, standard: 3, paper: 6}
planned: {paper: 6}
first_seed: 6

rows:
  - {name: EBM, overrides: [beta=0]}
  - {name: β = 1e-12, overrides: [beta=1e-12]}

placebo: EBM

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

contrasts: {row: EBM, columns: [Diversity ϑ]}

figures:
  - kind: curves
    name: accuracy
    title: Accuracy over the tasks seen so far
    curves: [accuracy]
    against: tasks_seen
  - {kind: curves, name: diversity, title: Diversity over training, curves: [diversity]}

notes:
  - >-
    At the paper budget a task has 2,000 steps. Seeds 0 to 5, in table2-cell, suggested a gain, so they are
    neither repeated here nor pooled with these. Run the three rows of a seed on one kind of processor.
  - >-
    The rule, fixed before these runs: the gain is confirmed only if the verdict on these six seeds is
    "supported", which it must be against the placebo too. Under any other it is dropped as a finding, and its
    interval is reported. No seeds are added.
  - >-
    The paper's mechanism needs β to raise ϑ. It is taken to do so only if the contrast's interval for ϑ, a
    median over training, is above 0.
