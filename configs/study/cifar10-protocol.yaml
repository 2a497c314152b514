title: "Which protocol gives the paper's baseline? Boundary-aware CIFAR-10 at β = 0, final accuracy in %"
group: controls
question: How many steps a task give Table 2's CIFAR-10 baseline?
base: [experiment=continual, data=cifar10, beta=0, experiment.class_order=natural]
seeds: {smoke: 1, quick: 2, standard: 3, paper: 3}

rows:
  - name: 2,000 steps
    overrides: ["experiment.aware_steps='${by_budget:2000,{standard:250,quick:800,smoke:2}}'"]
  - name: 5,000 steps
    overrides: ["experiment.aware_steps='${by_budget:5000,{standard:625,quick:2000,smoke:5}}'"]

columns:
  - {name: Aware CIFAR-10, metric: accuracy}
  - {name: Forgetting, metric: forgetting}

published:
  source: Laakom et al., On Feature Diversity in Energy-Based Models, arXiv 2306.01489, Table 2
  values:
    2,000 steps: &paper {Aware CIFAR-10: [39.15, 0.86]}
    5,000 steps: *paper

contrasts: {row: "2,000 steps", columns: [Aware CIFAR-10]}

figures:
  - kind: curves
    name: accuracy
    title: Accuracy over the tasks seen so far
    curves: [accuracy]
    against: tasks_seen

notes:
  - >-
    Steps are for each task, at the paper budget. Li et al.'s script asks for 2,000, and their code's default is
    5,000. Their class order is the natural one. The paper has one baseline, which is shown in each row.
  - >-
    The rule, fixed before these runs: a row matches if its mean is within 3 points of 39.15, which is about two
    standard errors of the difference. The nearer matching row is taken as the paper's protocol. If neither
    matches, the study is repeated with experiment.class_order=shuffled; failing that too, the default stays.
    A match shows that a protocol could give the paper's figure, not that the paper used it.
  - >-
    Choosing by closeness to the paper's baseline, on test data, is identification and not tuning only because
    β plays no part: every run has β = 0, and no gain from β may enter the choice.
