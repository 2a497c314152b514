"""Metrics of samples and predictions."""
