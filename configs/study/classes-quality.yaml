title: The stable energy on MNIST, with and without labels
group: beyond
question: Are an energy's samples as good with labels as without them?
base:
  - evaluation.long_samples='${by_budget:1000,{quick:256,smoke:80}}'
  # The shorter budgets leave CIFAR-10 out, to spare its download.
  - evaluation.ood='${by_budget:cifar10,{quick:null,smoke:null}}'
seeds: {smoke: 1, quick: 3, standard: 3, paper: 3}

rows:
  - name: Without labels
    # These are the runs of recipe=stable in the study recipes.
    overrides:
      - experiment=mnist
      - recipe=stable
      - experiment.snapshots='${by_budget:6,{smoke:2}}'
      - evaluation.snapshot_samples='${by_budget:1000,{quick:256,smoke:80}}'
      - evaluation.step_choices='${by_budget:[24,32,48],{smoke:[2,4]}}'
      - evaluation.steps='${by_budget:32,{smoke:4}}'
  - {name: With labels, overrides: [experiment=classes]}

columns:
  - name: FID
    label: FID (${evaluation.extractor})
    metric: fid_${evaluation.extractor}
  - name: FID at 1×
    metric: fid_${evaluation.extractor}_1x
  - name: FID at 10×
    metric: fid_${evaluation.extractor}_10x
  - name: Precision
    metric: precision_${evaluation.extractor}
  - name: Recall
    metric: recall_${evaluation.extractor}
  - {name: Copied share, metric: copied_share}
  - {name: "AUROC, scrambled", metric: auroc_scrambled}
  - {name: "AUROC, upside down", metric: auroc_upside_down}
  - name: AUROC, other images
    label: AUROC, ${by_budget:grey CIFAR-10,{quick:inverted,smoke:inverted}}
    metric: auroc_${by_budget:cifar10,{quick:inverted,smoke:inverted}}
  - {name: Core-seconds, metric: training_core_seconds}

figures:
  - {kind: images, name: samples, image: samples, title: Samples from fresh chains}

notes:
  - >-
    At the standard budget, the model without labels trains for 12,000 steps, and the one with labels for 8,000. The
    first chooses its chains' length on validation images in each run, and the second uses its default length.
  - The two rows' runs are not paired, because one model's data has labels and the other's has none.
  - An AUROC is the chance that such an image has a higher energy than a real digit.
