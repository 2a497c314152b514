title: Our recipes on CIFAR-10, at about equal training time
group: beyond
question: How well do our training recipes do on CIFAR-10?
base:
  - experiment=mnist
  - data=cifar10
  - evaluation.samples='${by_budget:10000,{standard:4000,quick:1024,smoke:80}}'
  - evaluation.long_samples='${by_budget:1000,{standard:512,quick:128,smoke:80}}'
seeds: {smoke: 1, quick: 1, standard: 3, paper: 3}

rows:
  - name: recipe=fast
    overrides:
      - recipe=fast
      - experiment.steps='${by_budget:180000,{standard:45000,quick:8000,smoke:12}}'
      - experiment.epoch_steps='${by_budget:1872,{standard:468,quick:468,smoke:6}}'  # Otherwise the learning rate would decay to nothing.
      - evaluation.step_choices='${by_budget:[24,28,32,36,40,48,64],{smoke:[2,4]}}'
  - name: recipe=stable_colour
    overrides:
      - recipe=stable_colour
      - energy.blur='${by_budget:${loss.blur},{smoke:10.0}}'  # Otherwise an untrained energy draws only one image.
      - evaluation.step_choices='${by_budget:[44,48,56],{smoke:[2,4]}}'

columns:
  - name: FID
    label: FID (${evaluation.extractor})
    metric: fid_${evaluation.extractor}
  - name: Floor FID
    metric: fid_${evaluation.extractor}_floor
  - name: FID at 1×
    metric: fid_${evaluation.extractor}_1x
  - name: FID at 10×
    metric: fid_${evaluation.extractor}_10x
  - {name: Chain steps, metric: chain_steps}
  - {name: Core-seconds, metric: training_core_seconds}

contrasts: {row: recipe=fast, columns: [FID]}

figures:
  - {kind: images, name: samples, image: samples, title: Samples from fresh chains}
  - {kind: images, name: long, image: long_chains, title: "Sixteen chains at 1, 3 and 10 times their length"}

notes:
  - The random_conv extractor sees colour and texture, and not what an image shows.
