"""Tell from a metric's name whether higher or lower is better, where the name leaves no doubt."""

import re
from typing import Literal

Better = Literal["higher", "lower"]

_LAST_WORDS: dict[Better, tuple[str, ...]] = {
    "lower": ("loss", "error", "err", "nll", "mse", "mae", "rmse", "perplexity"),
    "higher": ("acc", "accuracy", "f1", "auc", "auroc", "precision", "recall"),
}
_NEGATIONS = {"neg", "negative", "minus"}


def direction_from_name(name: str) -> Better | None:
    """Return the direction that the name's last word implies, or None if it is not clear."""
    words = re.findall(r"[a-z0-9]+", name.lower())
    if not words or _NEGATIONS.intersection(words):
        return None
    return next((better for better, last_words in _LAST_WORDS.items() if words[-1] in last_words), None)
