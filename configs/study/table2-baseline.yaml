title: "The baseline of Laakom et al.'s Table 2: class-incremental learning at β = 0, final accuracy in %"
group: papers
question: Does our baseline match Table 2's at full length? (Laakom et al., Table 2)
base: [experiment=continual]
seeds: {smoke: 1, quick: 2, standard: 3, paper: 3}

rows:
  - {name: EBM, overrides: [beta=0]}

columns:
  - name: Aware CIFAR-10
    metric: accuracy
    overrides: [data=cifar10]
  - name: Aware CIFAR-100
    metric: accuracy
    overrides: [data=cifar100, energy=masked, loss.negatives=examples]
  - name: Agnostic CIFAR-10
    metric: accuracy
    overrides: [data=cifar10, experiment.boundaries=agnostic]
  - name: Agnostic CIFAR-100
    metric: accuracy
    overrides: [data=cifar100, energy=masked, loss.negatives=examples, experiment.boundaries=agnostic]

published:
  source: Laakom et al., On Feature Diversity in Energy-Based Models, arXiv 2306.01489, Table 2
  values:
    EBM:
      Aware CIFAR-10: [39.15, 0.86]
      Aware CIFAR-100: [29.02, 0.24]
      Agnostic CIFAR-10: [48.40, 0.80]
      Agnostic CIFAR-100: [34.78, 0.26]

figures:
  - kind: curves
    name: accuracy
    title: Accuracy over the tasks seen so far
    columns: [Aware CIFAR-10, Aware CIFAR-100, Agnostic CIFAR-10, Agnostic CIFAR-100]
    curves: [accuracy]
    against: tasks_seen

notes:
  - Testing has no task identity, and chooses among all classes seen. The paper has 10 seeds.
  - >-
    The rule, fixed before these runs: a column misses if its mean is more than 2 points from the paper's, and also
    more than twice the standard error of the difference. A miss is a reason to compare our code with Li et al.'s.
    Only a real difference from their code is then corrected, and no setting is tuned.
