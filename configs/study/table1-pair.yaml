title: One pair of Table 1's runs, scored as they train
group: controls
question: Does one pair of Table 1's runs differ after all 60 epochs?
base:
  - experiment=mnist
  - evaluation.extractor=digits
  - experiment.snapshots='${by_budget:10,{smoke:2}}'
seeds: {smoke: 1, quick: 1, standard: 1, paper: 1}

rows:
  - {name: EBM, overrides: [beta=0]}
  - {name: β = 1e-13, overrides: [beta=1e-13]}

columns:
  - name: FID
    label: FID (${evaluation.extractor})
    metric: fid_${evaluation.extractor}
  - name: Buffer FID
    metric: fid_${evaluation.extractor}_buffer
  - {name: Digits present, metric: digits_present}
  - {name: NLL, metric: nll}
  - {name: Selected step, metric: selected_step}
  - {name: Diversity ϑ, metric: diversity}
  - {name: Gradient ratio, metric: gradient_ratio}

figures:
  - {kind: cost, name: cost, title: "Quality against time. Lines join snapshots, which are scored on fewer samples, and points are final scores."}
  - {kind: distance, name: distance, baseline: EBM, title: How far the pair drifts apart}
  - {kind: images, name: samples, image: samples, title: Samples from fresh chains}
  - {kind: curves, name: curves, title: Training, curves: [loss, validation_gap, diversity, gradient_ratio]}

notes:
  - >-
    One seed gives no interval, and so no verdict. At the paper budget, the first snapshot is as far as
    Table 1's standard runs get.
