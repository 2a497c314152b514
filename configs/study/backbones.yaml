title: "Class-incremental learning on a frozen, pretrained DINOv2: final accuracy in %"
group: beyond
question: How well does class-incremental learning do on a frozen, pretrained network?
base:
  - experiment=continual
  - backbone=facebook/dinov2-small
  - experiment.backbone_size='${by_budget:224,{quick:98,smoke:98}}'
seeds: {smoke: 1, quick: 2, standard: 3, paper: 10}
floor: Softmax fine-tuning

rows:
  - {name: Softmax fine-tuning, overrides: [energy=softmax_mlp, loss=fine_tuning]}
  - {name: Gated EBM, overrides: [energy=gated_mlp]}
  - {name: Quadratic energy (ours), overrides: [energy=quadratic]}
  - name: Quadratic energy on random features
    overrides:
      - energy=quadratic
      - energy.random_features='${by_budget:10000,{quick:2000,smoke:32}}'

columns:
  - {name: CIFAR-10, metric: accuracy, overrides: [data=cifar10]}
  - {name: CIFAR-100, metric: accuracy, overrides: [data=cifar100]}

figures:
  - kind: curves
    name: accuracy
    title: Accuracy over the tasks seen so far
    columns: [CIFAR-10, CIFAR-100]
    curves: [accuracy]
    against: tasks_seen

notes:
  - >-
    Every row stands on a network that was pretrained on far more images than these, and on ones like them.
    So none compares with the rows of the study continual-baselines, or with the papers' figures.
  - >-
    The backbone was chosen on 2,000 training images of CIFAR-100. The standard and paper budgets use its own input size
    of 224 pixels, and the shorter ones use 98. The quadratic energy chooses its ridge from the training images of the
    tasks so far, and nothing else is tuned. It does not depend on the seed. The last row puts a frozen,
    random ReLU layer under it, as RanPAC does (McDonnell et al., 2023). The standard and paper budgets use their width
    of 10,000.
