title: "Split MNIST at full length: final accuracy in %"
group: controls
question: Does our continual learning match Li et al.'s results on split MNIST?
base: [experiment=continual, data=split_mnist]
seeds: {smoke: 1, quick: 3, standard: 3, paper: 10}
floor: Softmax fine-tuning

rows:
  - {name: Softmax fine-tuning, overrides: [energy=softmax_mlp, loss=fine_tuning]}
  - name: EBM
    overrides: [energy=gated_mlp]
    by_column:
      Boundary-agnostic: [energy.depth=2]

columns:
  - {name: Boundary-aware, metric: accuracy}
  - {name: Boundary-agnostic, metric: accuracy, overrides: [experiment.boundaries=agnostic]}

published:
  source: the project page of Li et al., Energy-Based Models for Continual Learning
  values:
    Softmax fine-tuning: {Boundary-aware: [19.90, 0.02], Boundary-agnostic: [24.03, 0.59]}
    EBM: {Boundary-aware: [53.12, 0.04], Boundary-agnostic: [81.78, 1.22]}
