title: "Class-incremental learning on a frozen, pretrained DINOv2: final accuracy in %"
group: beyond
question: How well does class-incremental learning do on a frozen, pretrained network?
base: [experiment=continual, backbone=facebook/dinov2-small, experiment.backbone_size=98]
seeds: {smoke: 1, quick: 2, standard: 3, paper: 10}
floor: Softmax fine-tuning

rows:
  - {name: Softmax fine-tuning, overrides: [energy=softmax_mlp, loss=fine_tuning]}
  - {name: Gated EBM, overrides: [energy=gated_mlp]}
  - {name: Quadratic energy (ours), overrides: [energy=quadratic]}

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
    The backbone and its image size were chosen on 2,000 training images of CIFAR-100. The quadratic energy chooses
    its ridge from the training images of the tasks so far, and the other rows are not tuned. The quadratic energy
    draws no random number, so its seeds agree.
