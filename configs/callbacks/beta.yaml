# Adds β times the selected regulariser to the loss of your own LightningModule.
beta:
  _target_: ebmlab.training.Beta
  feature_layer: null  # the features are this layer's input; by default the last linear layer's
