title: Our MNIST recipe beside the paper's, by training time
base:
  - experiment=mnist
  - evaluation.snapshot_samples='${by_budget:1000,{smoke:80}}'
  - experiment.snapshots='${by_budget:6,{smoke:2}}'
seeds: {smoke: 1, quick: 3, standard: 3, paper: 3}

rows:
  - name: The paper's recipe
    overrides:
      - experiment.steps='${by_budget:4212,{quick:468,smoke:4}}'
      # Spelt out, as `quick` would change them.
      - experiment.batch_size=128
      - experiment.learning_rate=1e-4
      - experiment.restart_rate=0.05
      - experiment.weight_averaging=0
      - experiment.select=validation
      - sampler.steps=60
      - sampler.step_size=10
      - evaluation.steps=256
      - evaluation.step_size=10
  - {name: recipe=fast, overrides: [recipe=fast]}

columns:
  - name: FID
    label: FID (${evaluation.extractor})
    metric: fid_${evaluation.extractor}
  - name: Buffer FID
    metric: fid_${evaluation.extractor}_buffer
  - name: Precision
    metric: precision_${evaluation.extractor}
  - name: Recall
    metric: recall_${evaluation.extractor}
  - {name: Digits present, metric: digits_present}
  - {name: Copied share, metric: copied_share}
  - {name: Core-seconds, metric: training_core_seconds}

contrasts: {row: The paper's recipe, columns: [FID]}

figures:
  - {kind: cost, name: cost, title: "Quality against time. Lines: snapshots, on fewer samples. Points: the final scores."}
  - {kind: images, name: samples, image: samples, title: Samples from fresh chains}

notes:
  - >-
    Each recipe draws its fresh samples with its own chains. Their length is tuned for recipe=fast and not
    for the paper's, so the distances may overstate the gap between the two ways of training.
  - At the standard budget the paper's recipe gets nine epochs, about 15 minutes on 2 cores.
