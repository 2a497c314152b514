title: Our MNIST recipes beside the paper's
group: beyond
question: Which training recipe gives the best MNIST samples for its time?
base:
  - experiment=mnist
  - experiment.snapshots='${by_budget:6,{smoke:2}}'
  - evaluation.snapshot_samples='${by_budget:1000,{quick:256,smoke:80}}'
  - evaluation.long_samples='${by_budget:1000,{quick:256,smoke:80}}'
  # The shorter budgets leave CIFAR-10 out, to spare its download.
  - evaluation.ood='${by_budget:cifar10,{quick:null,smoke:null}}'
seeds: {smoke: 1, quick: 3, standard: 3, paper: 3}

rows:
  - name: The paper's recipe
    overrides:
      - experiment.steps='${by_budget:2808,{quick:468,smoke:4}}'
      # These are spelt out, because budget=quick would change them.
      - experiment.batch_size=128
      - experiment.learning_rate=1e-4
      - experiment.restart_rate=0.05
      - experiment.weight_averaging=0
      - experiment.select=validation
      - sampler.steps=60
      - sampler.step_size=10
      - evaluation.step_size=10
      - evaluation.step_choices='${by_budget:[128,256,384,512,768,1024,1536],{smoke:[2,4]}}'
  - name: recipe=fast
    overrides: [recipe=fast, "evaluation.step_choices='${by_budget:[24,28,32,36,40,48,64],{smoke:[2,4]}}'"]
  - name: recipe=stable
    overrides:
      - recipe=stable
      - evaluation.step_choices='${by_budget:[24,32,48],{smoke:[2,4]}}'
      # The choice replaces this length. It is spelt out so that the published records match this row.
      - evaluation.steps='${by_budget:32,{smoke:4}}'

columns:
  - name: FID
    label: FID (${evaluation.extractor})
    metric: fid_${evaluation.extractor}
  - {name: Chain steps, metric: chain_steps}
  - name: FID at 1×
    metric: fid_${evaluation.extractor}_1x
  - name: FID at 3×
    metric: fid_${evaluation.extractor}_3x
  - name: FID at 10×
    metric: fid_${evaluation.extractor}_10x
  - name: Precision
    metric: precision_${evaluation.extractor}
    page_only: true
  - name: Recall
    metric: recall_${evaluation.extractor}
    page_only: true
  - {name: Digits present, metric: digits_present}
  - {name: Copied share, metric: copied_share}
  - {name: "AUROC, noise", metric: auroc_noise}
  - {name: "AUROC, scrambled", metric: auroc_scrambled}
  - name: AUROC, other images
    label: AUROC, ${by_budget:grey CIFAR-10,{quick:inverted,smoke:inverted}}
    metric: auroc_${by_budget:cifar10,{quick:inverted,smoke:inverted}}
  - {name: Core-seconds, metric: training_core_seconds}

contrasts: {row: recipe=fast, columns: [FID, FID at 10×]}

figures:
  - {kind: cost, name: cost, title: "Quality against time. Lines join snapshots, which are scored on fewer samples, and points are final scores."}
  - {kind: lengths, name: lengths, title: Quality against the length of the chains}
  - {kind: images, name: samples, image: samples, title: Samples from fresh chains}
  - {kind: images, name: long, image: long_chains, title: "Sixteen chains at 1, 3 and 10 times their length"}

notes:
  - >-
    Each run draws its fresh samples with its recipe's own chains, at the length that scores best on validation
    images. At the standard budget the paper's recipe gets six of its 60 epochs, as in Table 1. recipe=stable may be
    better still past 48 steps, which were left out as ten times as many take long to score.
  - An AUROC is the chance that such an image has a higher energy than a real digit.
