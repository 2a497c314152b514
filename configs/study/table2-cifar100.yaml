title: "The CIFAR-100 claims of Laakom et al.'s Table 2, with the paper's ten seeds: final accuracy in %"
group: papers
question: Do Table 2's small gains on CIFAR-100 appear with ten seeds? (Laakom et al., Table 2)
base: [experiment=continual, data=cifar100, energy=masked, loss.negatives=examples]
seeds: {smoke: 1, quick: 2, standard: 3, paper: 10}
planned: {paper: 10}

rows:
  - {name: EBM, overrides: [beta=0]}
  - {name: β = 1e-12, overrides: [beta=1e-12]}

columns:
  - {name: Aware CIFAR-100, metric: accuracy}
  - {name: Agnostic CIFAR-100, metric: accuracy, overrides: &agnostic [experiment.boundaries=agnostic]}
  - {name: Gradient ratio (aware), metric: gradient_ratio}
  - {name: Gradient ratio (agnostic), metric: gradient_ratio, overrides: *agnostic}

published:
  source: Laakom et al., On Feature Diversity in Energy-Based Models, arXiv 2306.01489, Table 2
  values:
    EBM: {Aware CIFAR-100: [29.02, 0.24], Agnostic CIFAR-100: [34.78, 0.26]}
    β = 1e-12: {Aware CIFAR-100: [29.38, 0.21], Agnostic CIFAR-100: [35.20, 0.23]}

claims:
  - {row: β = 1e-12, baseline: EBM, column: Aware CIFAR-100, by: 0.36}
  - {row: β = 1e-12, baseline: EBM, column: Agnostic CIFAR-100, by: 0.42}

notes:
  - >-
    Testing has no task identity, and chooses among all classes seen. Seeds 0 to 2 are the runs of table2-claims,
    so the two studies are not independent.
  - >-
    The gradient ratio is the norm of the regulariser's gradient over the loss's, as a median over training.
    It tells whether β did anything.
