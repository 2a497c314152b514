title: "Does the trunk's batch norm matter? CIFAR-100 at β = 0, final accuracy in %"
group: controls
question: Does the faster batch norm mode change Table 2's CIFAR-100 baseline?
base:
  - experiment=continual
  - data=cifar100
  - energy=masked
  - loss.negatives=examples
  - beta=0
  - experiment.class_order=natural
  - experiment.aware_steps='${by_budget:5000,{standard:625,quick:80,smoke:2}}'
seeds: {smoke: 1, quick: 2, standard: 3, paper: 3}

rows:
  - {name: Evaluation mode, overrides: [energy.batch_norm=evaluation]}
  - {name: Training mode, overrides: [energy.batch_norm=training]}

columns:
  - {name: Aware CIFAR-100, metric: accuracy}
  - {name: Agnostic CIFAR-100, metric: accuracy, overrides: [experiment.boundaries=agnostic]}

published:
  source: Laakom et al., On Feature Diversity in Energy-Based Models, arXiv 2306.01489, Table 2
  values:
    Evaluation mode: &paper {Aware CIFAR-100: [29.02, 0.24], Agnostic CIFAR-100: [34.78, 0.26]}
    Training mode: *paper

contrasts: {row: Evaluation mode, columns: [Aware CIFAR-100, Agnostic CIFAR-100]}

figures:
  - kind: curves
    name: accuracy
    title: Accuracy over the tasks seen so far
    columns: [Aware CIFAR-100, Agnostic CIFAR-100]
    curves: [accuracy]
    against: tasks_seen

notes:
  - >-
    Training mode is Li et al.'s: the frozen trunk normalises each batch by its own statistics, and is tested with
    running statistics that follow the stream. The paper has one baseline, which is shown in each row.
  - >-
    Nothing is chosen from these runs. The paper budget uses training mode because Li et al.'s code does, and the
    shorter budgets use evaluation mode because it is faster.
