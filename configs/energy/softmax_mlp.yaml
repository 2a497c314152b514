_target_: ebmlab.continual.MlpClassifier
width: 400
