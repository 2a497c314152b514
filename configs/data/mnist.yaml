_target_: ebmlab.data.Mnist
validation: ${by_budget:5000,{smoke:256}}  # training images held out
stand_in: ${by_budget:false,{quick:true,smoke:true}}  # use scikit-learn's digits if MNIST is not at hand
mirrors:
  - https://ossci-datasets.s3.amazonaws.com/mnist/
  - https://storage.googleapis.com/cvdf-datasets/mnist/
