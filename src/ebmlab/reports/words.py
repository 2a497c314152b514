"""Turn the keys of metrics and settings into a paper's words, and write the captions of figures."""

import re

from ebmlab.reports.results import LOST, Results
from ebmlab.store.manifests import FigureSpec
from ebmlab.store.records import TRAINING_TIME, Metric

MAX_DRAWN_SEEDS = 20  # More seeds of a cell would change a figure little, and each is a file to read.
# Each key is a regular expression. Keys that read well with spaces for underscores need no entry.
_WORDS = {
    "step": "Training step",
    "beta": "Regulariser weight β",
    "diversity": "Diversity ϑ",
    r"(optimizer|experiment)\.(lr|learning_rate)": "Learning rate",
    r"experiment\.steps": "Training steps",
    r"data\.samples": "Training examples",
    TRAINING_TIME: "Training time",
    "energy_real": "Energy of data",
    "energy_sampled": "Energy of samples",
    "validation_gap": "Validation energy gap",
    r"fid_(.+)_(buffer|floor)": r"FID (\1, \2)",
    r"fid_(.+)_(\d+)x": r"FID (\1, chains \2× as long)",
    r"fid_(.+)": r"FID (\1)",
    r"kid_(.+)": r"KID (\1)",
    r"precision_(.+)": r"Precision (\1)",
    r"recall_(.+)": r"Recall (\1)",
    r"auroc_(.+)": r"AUROC (\1)",
    r"accuracy_task_(\d+)": r"Accuracy on task \1",
    "log_likelihood": "Log-likelihood",
    "log_likelihood_true": "True log-likelihood",
    "log_likelihood_ais": "Log-likelihood by AIS",
    r"js_distance_(floor|chains)": r"JS distance (\1)",
    "ais_ess": "AIS effective sample size",
    "(map|mean_average_precision)": "mAP",
    "bound_upper": "Bound, upper estimate",
    "bound_without_diversity": "Bound without ϑ",
    "rademacher": "Rademacher complexity",
    "rademacher_upper": "Complexity, upper estimate",
    "vacuous": "Vacuous share",
}
_SPELLED_OUT = {"val": "validation", "acc": "accuracy", "lr": "learning rate"}
_CAPITALS = {"ais", "auc", "auroc", "f1", "fid", "js", "kl", "mae", "mse", "nll", "rmse"}
_HOW_TO_READ = {
    "curves": "Lines are means over seeds, and bands ± 1 SEM.",
    "distance": "Each line is one seed's distance from the weights of {spec.baseline}, over their norm.",
    "cost": "Each point is one seed.",
    "lengths": "Each line is one seed.",
    "trials": "Each point is one trial: the mean over its seeds.",
    **dict.fromkeys(("images", "fields"), "From seed 0, unless a panel names another."),
}


def words(key: str, results: Results) -> str:
    """Return the words for a metric, a curve or a setting, with its unit. A study's `labels` come first."""
    if key in results.study.labels:
        return results.study.labels[key]
    text = _listed_words(key) or _words_from_key(key)
    unit = results.manifest.metrics.get(key, Metric()).unit
    return f"{text} ({unit})" if unit else text


def _listed_words(key: str) -> str:
    for pattern, text in _WORDS.items():
        if match := re.fullmatch(pattern, key):
            return match.expand(text).replace("_", " ")
    return ""


def _words_from_key(key: str) -> str:
    """Split a key at its underscores, and at dots and slashes between letters, and expand abbreviations."""
    parts = re.sub(r"^(experiment|evaluation)\.|(?<=[^\W\d])[./](?=[^\W\d])|_", " ", key).split()
    text = " ".join(part.upper() if part in _CAPITALS else _SPELLED_OUT.get(part, part) for part in parts)
    if re.match(r"[a-z]{2,}\b", text):  # A word such as "mAP" keeps its case.
        return text[0].upper() + text[1:]
    return text or key


def heading(column: str, results: Results) -> str:
    """Return a column's heading, in words if it is only the key of its metric, as in a sweep."""
    found = results.columns[column]
    is_key = found.heading.partition(" (")[0] == column == found.metric and not found.overrides
    return words(column, results) if is_key else found.heading


def caption(spec: FigureSpec, results: Results) -> str:
    """Return a figure's title, and how to read it."""
    sentences = [f"{spec.title.rstrip('.')}."] if spec.title else []
    sentences.append(_HOW_TO_READ.get(spec.kind, "Points are means over seeds, ± 1 SEM.").format(spec=spec))
    drawn = (runs for (row, _), runs in results.cells.items() if not spec.rows or row in spec.rows)
    if spec.kind == "curves" and any(run.status in LOST for runs in drawn for run in runs):
        sentences.append("A line breaks where it loses a seed, and goes on with any others.")
    most_seeds = max(map(len, results.cells.values()))
    if spec.kind in ("curves", "distance", "cost", "lengths") and most_seeds > MAX_DRAWN_SEEDS:
        sentences.append(f"Only the first {MAX_DRAWN_SEEDS} seeds are drawn.")
    return " ".join(sentences)
