"""From a study's YAML to its runs and its manifest."""
