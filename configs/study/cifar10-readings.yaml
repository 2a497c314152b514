title: "Which definitions of the regulariser survive β = 1e-11? Short runs on boundary-aware CIFAR-10"
group: controls
question: Which definitions of the regulariser train stably at the paper's largest β?
base:
  - experiment=continual
  - data=cifar10
  - experiment.class_order=natural
  - experiment.aware_steps='${by_budget:750,{standard:250,smoke:2}}'
  - regulariser.reading=batch_sum
  - experiment.feature_labels=own
seeds: {smoke: 1, quick: 2, standard: 3, paper: 3}

rows:
  - name: β = 0
    overrides: [beta=0]
  - name: Own label, batch sum
    overrides: [beta=1e-11]
  - name: Own label, batch mean
    overrides: [beta=1e-11, regulariser.reading=batch_mean]
  - name: Own label, task sum
    overrides: [beta=1e-11, regulariser.reading=dataset_sum]
  - name: Both labels, batch sum
    overrides: [beta=1e-11, experiment.feature_labels=all]
  - name: Both labels, batch mean
    overrides: [beta=1e-11, experiment.feature_labels=all, regulariser.reading=batch_mean]
  - name: Before the gate, β = 0
    overrides: [beta=0, experiment.feature_layer=head.before_gate]
  - name: Before the gate, batch sum
    overrides: [beta=1e-11, experiment.feature_layer=head.before_gate]
  - name: Before the gate, batch mean
    overrides: [beta=1e-11, experiment.feature_layer=head.before_gate, regulariser.reading=batch_mean]

columns:
  - {name: Accuracy, metric: accuracy}
  - {name: Diversity ϑ, metric: diversity}
  - {name: Gradient ratio, metric: gradient_ratio}

figures:
  - kind: curves
    name: curves
    title: Training. A seed that diverged counts until it stopped.
    curves: [diversity, gradient_ratio]

notes:
  - >-
    β is 1e-11 unless it is given, and the features follow the gate unless it says otherwise. "Own label, batch
    sum" is the default definition. Before the gate, both labels have the same features. ϑ is of the row's own
    features, so each side of the gate has its β = 0; those two train alike.
  - >-
    At the paper budget a task has 750 steps, not 2,000: three times the length at which the default definition
    diverged in one seed of three. These accuracies are not comparable with the paper's.
  - >-
    The rule, fixed before these runs: the paper reports no loss at β = 1e-11, so a definition does not fit it if
    any seed diverges. One whose ϑ is over twice that of its β = 0 is unstable, and is doubtful. The others
    fit as far as short runs can show. Accuracy plays no part in this.
