"""Set each estimator beside the scikit-learn estimator that a user would otherwise choose."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.datasets import make_friedman1, make_multilabel_classification
from sklearn.ensemble import HistGradientBoostingRegressor, VotingRegressor
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import NearestNeighbors
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ebmlab.data import Mulan
from ebmlab.estimators import EnergyDensity, EnergyMultilabelClassifier, EnergyRegressor
from ebmlab.files.tables.arff import read_arff
from ebmlab.metrics import multilabel_scores
from ebmlab.reports.console import make_console
from ebmlab.runs.config import default_data_dir
from feature_cases import Case, scored_by

MULAN_SETS = ("emotions", "birds", "cal500", "yeast", "scene", "mediamill_subset", "bibtex")
PREDICTED_ROWS = (10, 50_000)
QUANTILES = (0.05, 0.5, 0.95)
Split = tuple[Any, Any, Any, Any]  # the training features and targets, and then those for testing


def synthetic_cases() -> Iterator[Case]:
    """Fit each estimator to a small and a large table, and predict few and many rows."""
    yield from _classifier_cases()
    yield from _regressor_cases()
    yield from _density_cases()


def mulan_cases() -> Iterator[Case]:
    """Fit the classifier to each Mulan set that is on disk, and score it on that set's test rows."""
    root = Path(default_data_dir()).expanduser()
    for name in MULAN_SETS:
        folder = root / "multilabel" / name
        if not (folder / f"{name}.xml").exists():
            make_console().print(f"{name} is left out, because {folder} does not hold it.")
            continue
        split = _read_bibtex(folder) if name == "bibtex" else _read_mulan(name, root)
        # The peer is slow on bibtex, so it is fitted once, and the second case compares with our default.
        yield _classifier_fit(f"{name} (real data)", split)
        yield _threshold_fit(f"{name} (real data)", split)


def _read_mulan(name: str, root: Path) -> Split:
    data = Mulan(name, drop_unlabelled=False, standardise=False).load(root)
    return data.x_train, data.y_train.astype(int), data.x_test, data.y_test.astype(int)


def _read_bibtex(folder: Path) -> Split:
    """Read Mulan's bibtex files, with the words as a sparse matrix."""
    files = (folder / f"bibtex-{part}.arff" for part in ("train", "test"))
    train, test = (read_arff(file, labels=folder / "bibtex.xml", ignore=()) for file in files)
    x_train, x_test = (sparse.csr_array(table.feature_array()) for table in (train, test))
    return x_train, train.label_array(), x_test, test.label_array()


def _halves(x: Any, y: Any) -> Split:
    middle = len(y) // 2
    return x[:middle], y[:middle], x[middle:], y[middle:]


def _repeated(x: Any, rows: int) -> Any:
    return x[np.arange(rows) % x.shape[0]]


def _default_mlp(x: Any) -> Any:
    """Return a default MLPClassifier. Dense features are standardised for it, as ours are."""
    network = MLPClassifier(random_state=0)
    return network if sparse.issparse(x) else make_pipeline(StandardScaler(), network)


def _label_scores(split: Split, *classifiers: Any) -> str:
    _, _, x_test, y_test = split
    ours, theirs = (multilabel_scores(y_test, classifier.predict(x_test)) for classifier in classifiers)
    return (
        f"accuracy {ours['accuracy']:.2f} and {theirs['accuracy']:.2f}, "
        f"micro F1 {ours['micro_f1']:.1f} and {theirs['micro_f1']:.1f}"
    )


def _classifier_fit(size: str, split: Split) -> Case:
    x, y, _, _ = split
    ours = partial(EnergyMultilabelClassifier(random_state=0).fit, x, y)
    peer = partial(_default_mlp(x).fit, x, y)
    return Case("Classifier: fit", size, ours, "MLPClassifier", peer, partial(_label_scores, split))


def _threshold_fit(size: str, split: Split) -> Case:
    x, y, _, _ = split
    return Case(
        "Classifier: fit with a threshold for F1",
        size,
        partial(EnergyMultilabelClassifier(random_state=0, threshold="micro_f1").fit, x, y),
        "our default fit",
        partial(EnergyMultilabelClassifier(random_state=0).fit, x, y),
        partial(_label_scores, split),
        reason="It trains twice.",
    )


def _classifier_cases() -> Iterator[Case]:
    for rows, features, labels in ((500, 30, 5), (2000, 500, 50)):
        x, y = make_multilabel_classification(
            2 * rows, features, n_classes=labels, length=200, sparse=features > 100, random_state=1
        )
        yield _classifier_fit(f"{rows:,} × {features}, {labels} labels", _halves(x, y))

    x, y = make_multilabel_classification(300, 50, n_classes=10, random_state=1)
    ours, peer = EnergyMultilabelClassifier(random_state=0).fit(x, y), _default_mlp(x).fit(x, y)
    for rows in PREDICTED_ROWS:
        new = _repeated(x, rows)
        yield Case(
            "Classifier: predict_proba",
            f"{rows:,} × 50, 10 labels",
            partial(ours.predict_proba, new),
            "MLPClassifier",
            partial(peer.predict_proba, new),
            reason="After the network, the pairwise energy solves for each row's argmax.",
        )


def _regressor_cases() -> Iterator[Case]:
    ours = EnergyRegressor(random_state=0)
    networks = [(f"network {seed}", MLPRegressor(random_state=seed)) for seed in range(ours.members)]
    peer = make_pipeline(StandardScaler(), VotingRegressor(networks))
    peer_name = f"{ours.members} MLPRegressors"
    for rows in (500, 10_000):
        x, y, x_test, y_test = _halves(*make_friedman1(2 * rows, 20, noise=1.0, random_state=1))
        yield Case(
            "Regressor: fit",
            f"{rows:,} × 20",
            partial(ours.fit, x, y),
            peer_name,
            partial(peer.fit, x, y),
            scored_by("R²", lambda model, x=x_test, y=y_test: model.score(x, y), digits=3),
            reason="It takes 1,500 steps on a table of any size, and learns a whole density.",
        )

    # The time of a prediction does not depend on how long the networks were trained.
    ours.set_params(steps=20).fit(x[:200], y[:200])
    peer.fit(x[:200], y[:200])
    forests = [HistGradientBoostingRegressor(loss="quantile", quantile=level) for level in QUANTILES]
    for forest in forests:
        forest.fit(x[:1000], y[:1000])
    for rows in (10, 10_000):
        new = _repeated(x, rows)
        yield Case(
            "Regressor: predict",
            f"{rows:,} × 20",
            partial(ours.predict, new),
            peer_name,
            partial(peer.predict, new),
            reason="Its networks are deeper, and the mean is a numerical integral of the density.",
        )
        yield Case(
            "Regressor: predict_quantiles",
            f"{rows:,} × 20",
            partial(ours.predict_quantiles, new, QUANTILES),
            "3 boosted quantile models",
            lambda new=new: [forest.predict(new) for forest in forests],
            reason="Each quantile is a root of the mixture's distribution function.",
        )


def _curved_table(rows: int, seed: int) -> NDArray[np.float64]:
    """Draw rows of 12 columns, which lie near a curved surface of three dimensions."""
    mixing = np.random.default_rng(0).normal(size=(3, 12))
    random = np.random.default_rng(seed)
    return np.sin(random.normal(size=(rows, 3)) @ mixing) + 0.1 * random.normal(size=(rows, 12))


def _density_cases() -> Iterator[Case]:
    ours, mixture = EnergyDensity(random_state=0), GaussianMixture(16, random_state=0)
    test = _curved_table(1000, seed=2)
    for rows in (500, 20_000):
        x = _curved_table(rows, seed=1)
        yield Case(
            "Density: fit",
            f"{rows:,} × 12",
            partial(ours.fit, x),
            "a mixture of 16 Gaussians",
            partial(mixture.fit, x),
            scored_by("NLL", lambda model: -model.score_samples(test).mean(), digits=2),
            reason="It trains networks, for 1,000 steps on a table of any size.",
        )

    ours.set_params(steps=20).fit(x[:500])
    neighbours = NearestNeighbors().fit(x)
    for rows in (10, 10_000):
        new = _curved_table(rows, seed=3)
        yield Case(
            "Density: score_samples",
            f"{rows:,} × 12",
            partial(ours.score_samples, new),
            f"5 neighbours among {len(x):,}",
            partial(neighbours.kneighbors, new),
            reason="It runs an ensemble of networks.",
        )
        yield Case(
            "Density: sample",
            f"{rows:,} × 12",
            partial(ours.sample, rows, random_state=0),
            "its own score_samples",
            partial(ours.score_samples, new),
            reason="It draws one column after another, with a pass through its networks for each.",
        )
