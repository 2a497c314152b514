# This adds β times the selected regulariser to the loss of your own LightningModule.
beta:
  _target_: ebmlab.training.Beta
  feature_layer: null  # The features are this layer's input. The default is the last linear layer.
  real_pass: null  # This forward pass, counting from 0, has the real examples. With null, ebmlab finds it.
  real_rows: null  # The real examples are `all` rows of that pass, or its `first` or `last` rows.
