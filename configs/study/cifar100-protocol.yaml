title: "Does the trunk's batch norm matter? Boundary-aware CIFAR-100 at β = 0, final accuracy in %"
group: controls
question: Does batch norm explain the gap to Table 2's CIFAR-100 baseline?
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
  - {name: Forgetting, metric: forgetting}

published:
  source: Laakom et al., On Feature Diversity in Energy-Based Models, arXiv 2306.01489, Table 2
  values:
    Evaluation mode: &paper {Aware CIFAR-100: [29.02, 0.24]}
    Training mode: *paper

contrasts: {row: Evaluation mode, columns: [Aware CIFAR-100]}

figures:
  - kind: curves
    name: accuracy
    title: Accuracy over the tasks seen so far
    curves: [accuracy]
    against: tasks_seen

notes:
  - >-
    At the paper budget a task has 5,000 steps. Training mode is Li et al.'s: the frozen trunk normalises each
    batch by its own statistics, and is tested with running statistics that follow the stream. The paper has
    one baseline, which is shown in each row. Our trunk is pretrained by their recipe, and is not their file.
  - >-
    The rule, fixed before these runs: training mode is taken as the paper's protocol if the contrast's interval
    excludes 0 and its mean is the nearer to 29.02. Otherwise evaluation mode, which is cheaper, stays as a
    stated departure of the measured size.
  - >-
    Choosing by closeness to the paper's baseline, on test data, is identification and not tuning only because
    β plays no part: every run has β = 0, and no gain from β may enter the choice.
