"""Words for a paper's reader in place of keys, and each figure's caption."""

import re

from ebmlab.reports.results import LOST, Results
from ebmlab.store.manifests import FigureSpec
from ebmlab.store.records import TRAINING_TIME, Metric

MAX_SEEDS = 20  # of a cell, in a figure: more would change it little, and cost a file each
# Keys that read well enough with spaces for underscores are not here.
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
_HOW = {
    "curves": "Lines are means over seeds, and bands ± 1 SEM.",
    "distance": "Each line is one seed's distance from the weights of {spec.baseline}, over their norm.",
    "cost": "Each point is one seed.",
    "lengths": "Each line is one seed.",
    "trials": "Each point is one trial: the mean over its seeds.",
    **dict.fromkeys(("images", "fields"), "From seed 0, unless a panel names another."),
}


def words(key: str, results: Results) -> str:
    """For a metric, a curve or a setting, with its unit. A study's `labels` come first."""
    if key in results.study.labels:
        return results.study.labels[key]
    unit = results.manifest.metrics.get(key, Metric()).unit
    return (_known(key) or _spaced(key)) + f" ({unit})" * bool(unit)


def _known(key: str) -> str:
    found = ((re.fullmatch(pattern, key), text) for pattern, text in _WORDS.items())
    return next((match.expand(text).replace("_", " ") for match, text in found if match), "")


def _spaced(key: str) -> str:
    parts = re.sub(r"^(experiment|evaluation)\.|(?<=[^\W\d])[./](?=[^\W\d])|_", " ", key).split()
    text = " ".join(part.upper() if part in _CAPITALS else _SPELLED_OUT.get(part, part) for part in parts)
    return text[0].upper() + text[1:] if re.match(r"[a-z]{2,}\b", text) else text or key


def heading(column: str, results: Results) -> str:
    """A sweep's columns are named by their keys."""
    found = results.columns[column]
    is_key = found.heading.partition(" (")[0] == column == found.metric and not found.overrides
    return words(column, results) if is_key else found.heading


def caption(spec: FigureSpec, results: Results) -> str:
    how = _HOW.get(spec.kind, "Points are means over seeds, ± 1 SEM.").format(spec=spec)
    if spec.kind == "curves" and any(run.status in LOST for run in results.runs):
        how += " A line breaks where it loses a seed, and goes on with any others."
    if (
        spec.kind in ("curves", "distance", "cost", "lengths")
        and max(map(len, results.cells.values())) > MAX_SEEDS
    ):
        how += f" Only the first {MAX_SEEDS} seeds are drawn."
    return " ".join(filter(None, [spec.title and f"{spec.title.rstrip('.')}.", how, f"{results.title}."]))
