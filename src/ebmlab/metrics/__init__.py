"""Metrics of samples and predictions."""

from ebmlab.metrics.copying import check_copying
from ebmlab.metrics.extractors import load_extractor
from ebmlab.metrics.frechet import frechet_distance
from ebmlab.metrics.kernel import kernel_distance
from ebmlab.metrics.multilabel import multilabel_scores, row_accuracy
from ebmlab.metrics.neighbours import precision_recall
from ebmlab.metrics.outliers import auroc
from ebmlab.metrics.plane import PlaneGrid, js_distance
from ebmlab.metrics.samples import digit_histogram

__all__ = [
    "PlaneGrid",
    "auroc",
    "check_copying",
    "digit_histogram",
    "frechet_distance",
    "js_distance",
    "kernel_distance",
    "load_extractor",
    "multilabel_scores",
    "precision_recall",
    "row_accuracy",
]
