"""Feature diversity (Laakom et al.): its measure, its regularisers, and how they join any loss."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from ebmlab.accel.deferred_checks import require_within
from ebmlab.errors import InputError, require_positive

__all__ = [
    "Decorrelation",
    "RepellingTerm",
    "ScaleFreeSpread",
    "SpreadRegulariser",
    "VarianceCovariance",
    "capture_features",
    "pairwise_spread",
    "regularise",
    "theta",
]

PAPER_BATCH_SIZE = 128
LIMIT = 1000  # on the size of features and energies, both near 1 in healthy runs
_TINY = 1e-12


def pairwise_spread(features: Tensor) -> Tensor:
    """Sum over ordered pairs of (f_i - f_j)², in O(D): `(..., D) -> (...)`."""
    # The expanded form, 2D Σf² - 2(Σf)², cancels catastrophically when features share an offset.
    shifted = features - features[..., :1].detach()
    centred = shifted - shifted.mean(-1, keepdim=True)
    return 2 * features.shape[-1] * centred.square().sum(-1)


def theta(features: Tensor, tau: float = 0.95) -> Tensor:
    """The diversity ϑ that a share `tau` of the examples reach: `(..., B, D) -> (...)`.

    ϑ² is the (1 - tau) quantile of half the pairwise spread.
    """
    if not 0 < tau <= 1:
        raise InputError(f"tau must be in (0, 1], not {tau}")
    return torch.quantile(pairwise_spread(features) / 2, 1 - tau, dim=-1, interpolation="lower").sqrt()


@dataclass(frozen=True)
class SpreadRegulariser:
    """Minus the pairwise spread, summed over examples: `(..., B, D) -> (...)`.

    The paper sums over the training set and does not say what a minibatch does. `batch_sum` sums
    over 128 examples, as ordinary code at its batch size would; `dataset_sum` is the literal sum
    over `dataset_size` examples. Both scale the `batch_mean`, which is a third reading, so β means the
    same at any batch size.
    """

    kind: ClassVar = "regulariser"

    reading: Literal["batch_sum", "dataset_sum", "batch_mean"] = "batch_sum"
    dataset_size: int | None = None

    def __post_init__(self) -> None:
        if self.reading not in ("batch_sum", "dataset_sum", "batch_mean"):
            raise InputError(f"reading must be batch_sum, dataset_sum or batch_mean, not {self.reading!r}")
        if self.reading == "dataset_sum" and (self.dataset_size or 0) < 1:
            raise InputError("reading=dataset_sum needs a positive dataset_size")

    def __call__(self, features: Tensor) -> Tensor:
        examples = {"batch_sum": PAPER_BATCH_SIZE, "batch_mean": 1}.get(self.reading, self.dataset_size)
        assert examples is not None
        return -examples * pairwise_spread(features).mean(-1)


@contextmanager
def capture_features(module: nn.Module, layer: str | None = None) -> Iterator[list[Tensor]]:
    """Yield a list that gains the input of the submodule `layer` each time it is called.

    By default that is the last `nn.Linear` that the module declares.
    """
    captured: list[Tensor] = []
    hook = _find(module, layer).register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0]))
    try:
        yield captured
    finally:
        hook.remove()


def _find(module: nn.Module, layer: str | None) -> nn.Module:
    layers = dict(module.named_modules())
    if layer is None:
        layer = next((name for name in reversed(layers) if isinstance(layers[name], nn.Linear)), None)
    if layer not in layers:
        missing = "no linear layer to read features from" if layer is None else f"no layer {layer!r}"
        choices = ", ".join(name for name in layers if name)
        raise InputError(f"{type(module).__name__} has {missing}. Its layers: {choices}")
    return layers[layer]


def apply_regulariser(regulariser: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
    """Compute the regulariser for each model, and never show a user's regulariser more than `(B, D)`.

    Args:
        regulariser: A function from features of shape `(B, D)` to a scalar.
        features: Shape `(..., B, D)`. Any leading axes index models that are trained side by side.

    Returns:
        One value for each model, with shape `(...)`.
    """
    # The exact type is tested, because a user's subclass may not know about leading axes.
    if features.ndim <= 2 or type(regulariser) in _BATCHED_REGULARISERS:
        return regulariser(features)
    values = [regulariser(of_one_model) for of_one_model in features.flatten(0, -3)]
    first = values[0]
    if not isinstance(first, Tensor) or first.numel() != 1:
        found = f"shape {tuple(first.shape)}" if isinstance(first, Tensor) else f"a {type(first).__name__}"
        raise InputError(
            f"a regulariser must return a scalar tensor for features of shape (B, D), but it returned {found}"
        )
    return torch.stack(values).reshape(features.shape[:-2])


def regularise(
    loss: Tensor,
    features: Tensor,
    regulariser: Callable[[Tensor], Tensor],
    beta: float,
    parameters: Iterable[Tensor] | None = None,
) -> tuple[Tensor, dict[str, float]]:
    """Return `loss + beta * regulariser(features)` and, given `parameters`, a diagnosis.

    The diagnosis has `diversity` (ϑ at τ = 0.95) and `gradient_ratio`: the norm of the added
    term's gradient over that of the loss's. It costs two more backward passes and changes no
    gradient. Over leading grid axes, ϑ is averaged and the norms are taken jointly. If the loss
    is a scalar, the regulariser's values are summed over those axes.
    """
    term = None
    if beta:
        penalty = apply_regulariser(regulariser, features)
        if loss.ndim == 0 and features.ndim > 2:
            penalty = penalty.sum()
        term = beta * penalty
    total = loss if term is None else loss + term
    if parameters is None:
        return total, {}
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    ratio = 0.0 if term is None else float(_gradient_norm(term, trained) / _gradient_norm(loss, trained))
    return total, {"diversity": float(theta(features.detach()).mean()), "gradient_ratio": ratio}


def _gradient_norm(value: Tensor, parameters: list[Tensor]) -> Tensor:
    if not value.requires_grad:
        return torch.zeros((), dtype=torch.float64)
    gradients = torch.autograd.grad(value.sum(), parameters, retain_graph=True, materialize_grads=True)
    # The squares of a tiny β's gradient underflow in float32.
    return torch.stack([gradient.cpu().double().norm() for gradient in gradients]).norm()


def require_bounded(features: Tensor, energies: Tensor | None = None) -> None:
    """Raise `DivergenceError` if the typical feature or energy is past the limit, or not finite."""
    for name, values in (("features", features), ("energies", energies)):
        if values is not None:
            message = f"the root mean square of the {name} is {{:.3g}} (limit {LIMIT})"
            require_within(values.detach().square().mean().sqrt(), message, LIMIT)


@dataclass(frozen=True)
class ScaleFreeSpread:
    """Minus the mean of the pairwise spread over 2 D ‖f‖², its largest value at that norm: in [-1, 0].

    This is ϑ² / (D A²), the share by which diversity tightens the paper's bounds. Larger features gain
    nothing from it.
    """

    kind: ClassVar = "regulariser"

    def __call__(self, features: Tensor) -> Tensor:
        largest = 2 * features.shape[-1] * features.square().sum(-1)
        return -(pairwise_spread(features) / largest.clamp_min(_TINY)).mean(-1)


@dataclass(frozen=True)
class RepellingTerm:
    """EBGAN's (Zhao et al. 2017): the mean squared cosine between different examples' features."""

    kind: ClassVar = "regulariser"

    def __call__(self, features: Tensor) -> Tensor:
        directions = features * features.square().sum(-1, keepdim=True).clamp_min(_TINY).rsqrt()
        return _cross_products(directions) / _ordered_pairs(features.shape[-2])


@dataclass(frozen=True)
class Decorrelation:
    """After Barlow Twins (Zbontar et al. 2021): the mean squared correlation between different features.

    There is one view, so the diagonal is 1 already and only the redundancy term remains.
    """

    kind: ClassVar = "regulariser"

    def __call__(self, features: Tensor) -> Tensor:
        centred = features - features.mean(-2, keepdim=True)
        # Batch norm's epsilon, as in Barlow Twins: a nearly dead feature must not get a huge gradient.
        scaled = centred * (centred.square().mean(-2, keepdim=True) + 1e-5).rsqrt()
        return _cross_products(scaled.mT) / features.shape[-2] ** 2 / _ordered_pairs(features.shape[-1])


@dataclass(frozen=True)
class VarianceCovariance:
    """VICReg's two terms (Bardes et al. 2022), by default in its proportion of 25 to 1.

    The mean shortfall of each feature's standard deviation from `target`, plus `covariance_weight` times
    the squared covariances between different features, summed and divided by D.
    """

    kind: ClassVar = "regulariser"

    target: float = 1.0
    covariance_weight: float = 0.04

    def __post_init__(self) -> None:
        require_positive(target=self.target)
        if not self.covariance_weight >= 0:
            raise InputError(f"covariance_weight must not be negative, but is {self.covariance_weight}")

    def __call__(self, features: Tensor) -> Tensor:
        examples, width = features.shape[-2:]
        centred = (features - features.mean(-2, keepdim=True)) / max(examples - 1, 1) ** 0.5
        shortfall = torch.relu(self.target - (centred.square().sum(-2) + 1e-4).sqrt()).mean(-1)
        return shortfall + self.covariance_weight * _cross_products(centred.mT) / width


# These handle leading axes themselves, so one call serves all models.
_BATCHED_REGULARISERS = (SpreadRegulariser, ScaleFreeSpread, RepellingTerm, Decorrelation, VarianceCovariance)


def _cross_products(rows: Tensor) -> Tensor:
    """The sum of squared dot products between different rows."""
    # Both Gram matrices have the same Frobenius norm, so take the smaller.
    gram = rows @ rows.mT if rows.shape[-2] <= rows.shape[-1] else rows.mT @ rows
    return gram.square().sum((-1, -2)) - rows.square().sum(-1).square().sum(-1)


def _ordered_pairs(count: int) -> int:
    return max(count * (count - 1), 1)
