title: Drawing and recognising MNIST digits with one energy
group: beyond
question: Does one energy draw the digit that is asked for, and classify digits too?
base:
  - experiment=classes
  # These match the study classes-quality, so that the two share their runs and their scores.
  - evaluation.long_samples='${by_budget:1000,{quick:256,smoke:80}}'
  - evaluation.ood='${by_budget:cifar10,{quick:null,smoke:null}}'
seeds: {smoke: 1, quick: 3, standard: 3, paper: 3}

rows:
  - {name: With guidance}
  - name: Without guidance
    overrides:
      - evaluation.guidance=0
      - evaluation.samples='${by_budget:2000,{quick:1024,smoke:80}}'
      - evaluation.long_samples=null
      - evaluation.ood=null

columns:
  - {name: Samples of the right digit, metric: digit_agreement}
  - {name: Accuracy, metric: accuracy}

figures:
  - {kind: images, name: samples, image: samples, title: Ten fresh samples of each digit}

notes:
  - >-
    Both rows score the same trained models. A sample shows the right digit if ebmlab's digit classifier, which is a
    separate network, sees the digit that was asked for. Accuracy is that of the model's own classifier.
  - The settings were chosen on validation images, with short runs and with seed 0's model.
  - The study classes-quality compares these samples with those of the unconditional model.
