_target_: ebmlab.data.Mnist
validation: ${by_budget:5000,{smoke:256}}  # This many training images are held out for validation.
stand_in: ${by_budget:false,{quick:true,smoke:true}}  # If true, scikit-learn's digits replace a missing MNIST.
mirrors:
  - https://ossci-datasets.s3.amazonaws.com/mnist/
  - https://storage.googleapis.com/cvdf-datasets/mnist/
