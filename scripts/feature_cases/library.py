"""Set the library's samplers, losses, metrics and baselines beside peers and floors.

The other benchmarks cover Langevin dynamics on the paper's network, the Fenchel-Young losses and the steps of
continual learning.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy.linalg import sqrtm
from sklearn import metrics as peer_metrics
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LogisticRegressionCV, RidgeClassifierCV
from sklearn.model_selection import ShuffleSplit
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import NearestNeighbors
from torch import Tensor, nn

from ebmlab import diversity, losses, metrics, sampling
from ebmlab.bounds import diversity_report
from ebmlab.continual.discriminant import StreamingDiscriminant
from ebmlab.continual.ridge import CANDIDATES
from ebmlab.data import read_multilabel
from ebmlab.energies import MlpEnergy, ResidualEnergy
from ebmlab.learners import ExtraTreesBaseline, LogisticBaseline
from feature_cases import Case

STEPS = 10
LEAPFROG_STEPS = 5


def cases() -> Iterator[Case]:
    """Yield every case of the library."""
    torch.manual_seed(1)
    yield from _sampler_and_loss_cases()
    yield from _diversity_cases()
    yield from _distance_cases()
    yield from _label_cases()
    yield from _baseline_cases()


def _input_gradients(energy: nn.Module, x: Tensor, count: int) -> None:
    x = x.detach().requires_grad_()
    for _ in range(count):
        torch.autograd.grad(energy(x).sum(), x)


def _backward(loss: Callable[..., Tensor], *arguments: object) -> None:
    loss(*arguments).mean().backward()


def _plain_score_matching(energy: nn.Module, x: Tensor, noise: float = 0.1) -> Tensor:
    """Compute the loss of denoising score matching, with each noise vector and its negative as in ours."""
    half = torch.randn_like(x)
    direction = torch.cat([half, -half])
    noisy = (torch.cat([x, x]) + noise * direction).requires_grad_()
    (gradient,) = torch.autograd.grad(energy(noisy).sum(), noisy, create_graph=True)
    return (noise * gradient - direction).square().mean()


def _sampler_and_loss_cases() -> Iterator[Case]:
    inputs = {
        "64 points, a small MLP": (MlpEnergy(width=64), torch.rand(64, 2)),
        "16 images, a ResNet": (ResidualEnergy(width=16), torch.rand(16, 1, 28, 28)),
    }
    bounds = (-1.0, 1.0)
    samplers = {
        "Langevin": (sampling.Langevin(STEPS, 1e-3, "tied", bounds=bounds), STEPS),
        "Mala": (sampling.Mala(STEPS, 1e-3, bounds), STEPS + 1),
        "Hmc": (sampling.Hmc(2, 1e-2, LEAPFROG_STEPS, bounds=bounds), 2 * LEAPFROG_STEPS + 1),
    }
    bookkeeping = "On a tiny network, the noise, the walls and the acceptance test cost more than a gradient."
    for size, (energy, x) in inputs.items():
        for name, (sampler, count) in samplers.items():
            floor = partial(_input_gradients, energy, x, count)
            yield Case(name, size, partial(sampler, energy, x), "its gradients", floor, reason=bookkeeping)
        yield Case(
            "DenoisingScoreMatching",
            size,
            partial(_backward, losses.DenoisingScoreMatching(), energy, x),
            "plain PyTorch",
            partial(_backward, _plain_score_matching, energy, x),
        )
        discrepancy = losses.EnergyDiscrepancy()
        yield Case(
            "EnergyDiscrepancy",
            size,
            partial(_backward, discrepancy, energy, x),
            "its network's passes",
            partial(_backward, energy, torch.cat([x] * (discrepancy.contrasts + 1))),
        )

    levels, leapfrog_steps = 20, 3
    for chains, dimensions in ((32, 2), (256, 784)):
        energy = MlpEnergy((dimensions,), width=128)
        settings = ((dimensions,), bounds, chains, levels, leapfrog_steps)
        yield Case(
            "estimate_log_partition",
            f"{chains} chains × {dimensions}, an MLP",
            partial(sampling.estimate_log_partition, energy, *settings),
            "its gradients",
            partial(_input_gradients, energy, torch.rand(chains, dimensions), levels * leapfrog_steps),
            reason="Each level needs two more passes, further chains tune the step size, and walls reflect.",
        )


def _plain_spread(features: Tensor) -> Tensor:
    """Sum the squared differences between all pairs of features, as the paper writes it."""
    return (features[:, :, None] - features[:, None, :]).square().sum()


def _diversity_cases() -> Iterator[Case]:
    for rows, width in ((32, 16), (128, 256)):
        features = torch.randn(rows, width, requires_grad=True)
        yield Case(
            "SpreadRegulariser",
            f"{rows} × {width}",
            partial(_backward, diversity.SpreadRegulariser(), features),
            "the sum over all pairs",
            partial(_backward, _plain_spread, features),
        )
    model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 1, bias=False))
    for rows in (100, 20_000):
        x = torch.randn(rows, 32)
        yield Case(
            "diversity_report",
            f"{rows:,} × 256 features",
            partial(diversity_report, model, x),
            "its network",
            partial(torch.no_grad()(model), x),
            reason="It also bounds the features' diversity, and estimates their Rademacher complexity.",
        )


def _scipy_frechet(a: NDArray, b: NDArray) -> float:
    """Compute the Fréchet distance by pytorch-fid's formula."""
    first, second = np.cov(a.T), np.cov(b.T)
    cross = np.trace(sqrtm(first @ second)).real
    return np.square(a.mean(0) - b.mean(0)).sum() + np.trace(first + second) - 2 * cross


def _kernel_means(a: NDArray, b: NDArray) -> list[float]:
    return [peer_metrics.pairwise.polynomial_kernel(*pair).mean() for pair in ((a, a), (b, b), (a, b))]


def _plain_precision_recall(generated: NDArray, real: NDArray) -> list[float]:
    shares = []
    for points, centres in ((generated, real), (real, generated)):
        distances, _ = NearestNeighbors(n_neighbors=3).fit(centres).kneighbors()
        shares.append((peer_metrics.euclidean_distances(points, centres) <= distances[:, -1]).any(1).mean())
    return shares


def _distance_cases() -> Iterator[Case]:
    random = np.random.default_rng(1)
    functions = (
        (metrics.frechet_distance, "SciPy's sqrtm", _scipy_frechet),
        (metrics.kernel_distance, "scikit-learn", _kernel_means),
        (metrics.precision_recall, "scikit-learn", _plain_precision_recall),
    )
    for rows, width in ((200, 32), (3000, 512)):
        a, b = random.normal(size=(2, rows, width))
        for ours, name, peer in functions:
            yield Case(ours.__name__, f"{rows:,} × {width}", partial(ours, a, b), name, partial(peer, a, b))
    for rows in (200, 200_000):
        energies = random.normal(size=2 * rows)
        peer = partial(peer_metrics.roc_auc_score, np.arange(2 * rows) >= rows, energies)
        yield Case(
            "auroc", f"{rows:,} of each", partial(metrics.auroc, *np.split(energies, 2)), "scikit-learn", peer
        )


def _peer_label_scores(truth: NDArray, p: NDArray) -> None:
    peer_metrics.precision_recall_fscore_support(truth, p > 0.5)
    peer_metrics.average_precision_score(truth, p, average=None)


def _label_cases() -> Iterator[Case]:
    random = np.random.default_rng(1)
    for rows, labels in ((200, 5), (10_000, 50)):
        size = f"{rows:,} × {labels}"
        p = random.random((rows, labels))
        truth = (random.random(p.shape) < p).astype(int)
        ours = partial(metrics.multilabel_scores, truth, p > 0.5)
        peer = partial(peer_metrics.f1_score, truth, p > 0.5, average="micro")
        yield Case("multilabel_scores", size, ours, "scikit-learn's F1", peer)
        ours = partial(metrics.label_scores, truth, p)
        yield Case("label_scores", size, ours, "scikit-learn", partial(_peer_label_scores, truth, p))
        with TemporaryDirectory() as folder:
            path = Path(folder, "table.csv")
            frame = pd.DataFrame(p.round(5)).add_prefix("x").join(pd.DataFrame(truth).add_prefix("label "))
            frame.to_csv(path, index=False)
            yield Case(
                "read_multilabel",
                f"a CSV file of {rows:,} × {2 * labels}",
                partial(read_multilabel, path, labels),
                "pandas",
                partial(pd.read_csv, path),
                reason="It also finds the file's dialect, and checks every cell.",
            )


def _fit_discriminant(x: Tensor, y: Tensor, ridge: float | Literal["auto"]) -> None:
    discriminant = StreamingDiscriminant(x.shape[1], classes=10, ridge=ridge)
    for batch in zip(x.split(500), y.split(500), strict=True):
        discriminant.update(*batch)
    discriminant.solve()


def _baseline_cases() -> Iterator[Case]:
    random = np.random.default_rng(1)
    for rows, features, labels in ((200, 20, 4), (2000, 100, 12)):
        size = f"{rows:,} × {features}, {labels} labels"
        x = random.normal(size=(rows, features))
        y = (x[:, :labels] + random.logistic(size=(rows, labels)) > 0).astype(int)
        ours = LogisticBaseline()
        split = ShuffleSplit(1, test_size=ours.validation_fraction, random_state=0)
        peer = OneVsRestClassifier(LogisticRegressionCV(Cs=len(ours.l2_penalties), cv=split))
        yield Case(
            "LogisticBaseline: fit", size, partial(ours.fit, x, y), "scikit-learn", partial(peer.fit, x, y)
        )

        forest = ExtraTreesRegressor(50, max_features="sqrt", random_state=0).fit(x, y)
        yield Case(
            "ExtraTreesBaseline: predict",
            size,
            partial(ExtraTreesBaseline(50).fit(x, y), x),
            "scikit-learn",
            partial(forest.predict, x),
            reason="It walks the trees in NumPy, so that a run can store them without a pickle.",
        )
    for rows, features in ((200, 32), (5000, 1024)):
        x, y = torch.randn(rows, features), torch.arange(rows) % 10
        peer = partial(LinearDiscriminantAnalysis("lsqr", shrinkage=0.1).fit, x.numpy(), y.numpy())
        size = f"{rows:,} × {features:,}"
        ours = partial(_fit_discriminant, x, y, 0.1)
        yield Case("The quadratic energy: fit", size, ours, "scikit-learn's LDA", peer)

        # The ridge is chosen on classes that differ, as noise alone would end the search at once.
        x = x + torch.randn(10, features)[y] / 4
        peer = partial(RidgeClassifierCV(rows * np.array(CANDIDATES)).fit, x.numpy(), y.numpy())
        ours = partial(_fit_discriminant, x, y, "auto")
        yield Case("The quadratic energy: fit, and choose the ridge", size, ours, "RidgeClassifierCV", peer)
