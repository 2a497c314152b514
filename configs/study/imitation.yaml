title: Behaviour cloning with generalized Fenchel-Young losses
group: papers
question: Do Fenchel-Young losses help behaviour cloning? (Blondel et al.)
base: [experiment=imitation, "data.split_seed=${seed}"]
seeds: {smoke: 1, quick: 3, standard: 3, paper: 3}

rows:
  - {name: Squared error, overrides: [energy=unary, loss=squared_error, loss.project=false]}
  - {name: Unary, overrides: [energy=unary]}
  - {name: Pairwise, overrides: [energy=pairwise]}

columns:
  - {name: Door action error, metric: action_error, overrides: [data=door, data.demonstrations=15]}
  - name: Door return (1)
    metric: return
    overrides: [data=door, data.demonstrations=1, evaluation.rollouts=true]
    optional: true
  - name: Door return (5)
    metric: return
    overrides: [data=door, data.demonstrations=5, evaluation.rollouts=true]
    optional: true
  - name: Door return (15)
    metric: return
    overrides: [data=door, data.demonstrations=15, evaluation.rollouts=true]
    optional: true
  - name: Reacher return (16)
    metric: return
    overrides: [data=reacher_scripted, data.demonstrations=16, evaluation.rollouts=true]
    optional: true
  - name: Reacher return (64)
    metric: return
    overrides: [data=reacher_scripted, data.demonstrations=64, evaluation.rollouts=true]
    optional: true
  - name: Reacher return (256)
    metric: return
    overrides: [data=reacher_scripted, data.demonstrations=256, evaluation.rollouts=true]
    optional: true
  - name: Reacher success % (256)
    metric: success
    overrides: [data=reacher_scripted, data.demonstrations=256, evaluation.rollouts=true]
    optional: true

figures:
  - kind: trend
    name: door
    title: Adroit door, human demonstrations
    columns: [Door return (1), Door return (5), Door return (15)]
    x_label: Demonstrations
  - kind: trend
    name: reacher
    title: Reacher, scripted demonstrations
    columns: [Reacher return (16), Reacher return (64), Reacher return (256)]
    x_label: Demonstrations

notes:
  - >-
    These tasks are our choice, as the paper's are not known to us, so there is no figure to match and no
    claim. The door's demonstrations are human; Reacher's come from a scripted controller.
  - >-
    A heading's brackets give the number of training demonstrations. The action error is the root mean square over
    held-out episodes, with actions in [0, 1]. Each seed has its own split by episode, so the references
    below come once for each seed.
