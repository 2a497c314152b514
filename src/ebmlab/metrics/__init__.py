"""Score generated samples, densities on the plane and multilabel predictions."""

from ebmlab.metrics.distances import frechet_distance, kernel_distance, precision_recall
from ebmlab.metrics.extractors import load_extractor
from ebmlab.metrics.images import auroc, check_copying, digit_histogram
from ebmlab.metrics.multilabel import label_scores, multilabel_scores, row_accuracy
from ebmlab.metrics.plane import PlaneGrid, js_distance

__all__ = [
    "PlaneGrid",
    "auroc",
    "check_copying",
    "digit_histogram",
    "frechet_distance",
    "js_distance",
    "kernel_distance",
    "label_scores",
    "load_extractor",
    "multilabel_scores",
    "precision_recall",
    "row_accuracy",
]
