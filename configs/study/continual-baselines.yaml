title: "Class-incremental baselines, boundary-aware: final accuracy in %"
group: beyond
question: How do energies compare with replay and other class-incremental methods?
base: [experiment=continual]
seeds: {smoke: 1, quick: 2, standard: 3, paper: 10}
floor: Softmax fine-tuning

rows:
  - name: Softmax fine-tuning
    overrides: [loss=fine_tuning]
    by_column: &softmax
      CIFAR-10: [energy=softmax_conv]
      CIFAR-100: [energy=softmax_pretrained]
  - {name: Labels trick, overrides: [loss=labels_trick], by_column: *softmax}
  - {name: Online EWC, overrides: [loss=online_ewc], by_column: *softmax}
  - name: EBM (the paper's)
    by_column:
      CIFAR-100: [energy=masked, loss.negatives=examples]
  - name: Paper's loss on patch features
    overrides: [energy=gated_patches, experiment.augment=false, experiment.learning_rate=2e-5]
    by_column:
      CIFAR-100: [loss.negatives=examples]
  - {name: Quadratic energy (ours), overrides: [energy=quadratic]}
  - {name: "Replay of 2,000 examples", overrides: [loss=replay, loss.capacity=2000], by_column: *softmax}
  - {name: Joint training, overrides: [loss=joint], by_column: *softmax}

columns:
  - {name: CIFAR-10, metric: accuracy, overrides: [data=cifar10]}
  - {name: CIFAR-100, metric: accuracy, overrides: [data=cifar100]}

published:
  source: the project page of Li et al., Energy-Based Models for Continual Learning (not Laakom et al.'s Table 2)
  values:
    Softmax fine-tuning: {CIFAR-10: [19.06, 0.05], CIFAR-100: [8.18, 0.10]}
    Online EWC: {CIFAR-10: [19.07, 0.13], CIFAR-100: [8.38, 0.15]}
    EBM (the paper's): {CIFAR-10: [38.84, 1.08], CIFAR-100: [30.28, 0.28]}

figures:
  - kind: curves
    name: accuracy
    title: Accuracy over the tasks seen so far
    rows:
      - Softmax fine-tuning
      - Labels trick
      - Online EWC
      - EBM (the paper's)
      - Paper's loss on patch features
      - Quadratic energy (ours)
      - Replay of 2,000 examples
    columns: [CIFAR-10, CIFAR-100]
    curves: [accuracy]
    against: tasks_seen

notes:
  - >-
    The quadratic energy is not the paper's method. It is linear discriminant analysis, updated in closed
    form, on patch features learnt from the first task, with no stored images and no pretraining. It
    chooses its ridge from the training images of the tasks so far, but the features' settings were tuned on
    validation images of all classes. The row above it trains the paper's loss on the same features.
  - >-
    Fine-tuning is the floor. Joint training sees all tasks at once for as many steps, and is the ceiling
    for the softmax network only. Replay alone stores examples. EWC's strength is not tuned.
