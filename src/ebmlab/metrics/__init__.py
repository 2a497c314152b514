"""Metrics of samples and predictions."""

from ebmlab.metrics.extractors import load_extractor
from ebmlab.metrics.frechet import frechet_distance

__all__ = ["frechet_distance", "load_extractor"]
