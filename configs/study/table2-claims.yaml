title: "The claims of Laakom et al.'s Table 2: class-incremental learning, final accuracy in %"
group: papers
question: Does the paper's best β give Table 2's gains at full length? (Laakom et al., Table 2)
base: [experiment=continual]
seeds: {smoke: 1, quick: 2, standard: 3, paper: 3}
planned: {paper: 3}

rows:
  - {name: EBM, overrides: [beta=0]}
  - {name: β = 1e-12, overrides: [beta=1e-12]}

columns:
  - name: Aware CIFAR-10
    metric: accuracy
    overrides: &cifar10 [data=cifar10]
  - name: Aware CIFAR-100
    metric: accuracy
    overrides: &cifar100 [data=cifar100, energy=masked, loss.negatives=examples]
  - name: Agnostic CIFAR-10
    metric: accuracy
    overrides: [data=cifar10, experiment.boundaries=agnostic]
  - name: Agnostic CIFAR-100
    metric: accuracy
    overrides: [data=cifar100, energy=masked, loss.negatives=examples, experiment.boundaries=agnostic]
  - {name: Gradient ratio (aware CIFAR-10), metric: gradient_ratio, overrides: *cifar10}
  - {name: Gradient ratio (aware CIFAR-100), metric: gradient_ratio, overrides: *cifar100}

published:
  source: Laakom et al., On Feature Diversity in Energy-Based Models, arXiv 2306.01489, Table 2
  values:
    EBM:
      Aware CIFAR-10: [39.15, 0.86]
      Aware CIFAR-100: [29.02, 0.24]
      Agnostic CIFAR-10: [48.40, 0.80]
      Agnostic CIFAR-100: [34.78, 0.26]
    β = 1e-12:
      Aware CIFAR-10: [40.64, 0.79]
      Aware CIFAR-100: [29.38, 0.21]
      Agnostic CIFAR-10: [50.25, 0.63]
      Agnostic CIFAR-100: [35.20, 0.23]

claims:
  - {row: β = 1e-12, baseline: EBM, column: Aware CIFAR-10, by: 1.49}
  - {row: β = 1e-12, baseline: EBM, column: Aware CIFAR-100, by: 0.36}
  - {row: β = 1e-12, baseline: EBM, column: Agnostic CIFAR-10, by: 1.85}
  - {row: β = 1e-12, baseline: EBM, column: Agnostic CIFAR-100, by: 0.42}

figures:
  - kind: curves
    name: figure4
    title: Accuracy over the tasks seen so far, as in the paper's Figure 4
    columns: [Aware CIFAR-10, Aware CIFAR-100, Agnostic CIFAR-10, Agnostic CIFAR-100]
    curves: [accuracy]
    against: tasks_seen

notes:
  - >-
    Testing has no task identity, and chooses among all classes seen. The EBM's runs are those of table2-baseline.
    The paper has 10 seeds, and two more values of β, which the study table2 runs too.
  - >-
    The gradient ratio is the norm of the regulariser's gradient over the loss's, as a median over training.
    It tells whether β did anything.
