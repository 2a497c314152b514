# Adds β times the selected regulariser to the loss of your own LightningModule.
beta:
  _target_: ebmlab.training.Beta
  feature_layer: null  # the features are this layer's input; by default the last linear layer's
  real_pass: null  # which forward pass has the real examples, from 0; null finds it
  real_rows: null  # all, first or last rows of that pass
