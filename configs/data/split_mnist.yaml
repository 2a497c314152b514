_target_: ebmlab.data.LabelledMnist
mirrors:
  - https://ossci-datasets.s3.amazonaws.com/mnist/
  - https://storage.googleapis.com/cvdf-datasets/mnist/
