"""Using a finished run: loading its model, predicting, sampling and scoring it again."""
