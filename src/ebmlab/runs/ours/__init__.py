"""Run a subclass of `Experiment`, which is built from ebmlab's parts and scored by its `Scoring`."""
