"""Measure the diversity of a network's features (Laakom et al.), and reward it in any loss.

Features are the input of one layer of a network, by default its last linear layer. They have shape `(B, D)`,
for B examples and D features. A regulariser is any callable that maps such features to a scalar, which is
lower when they are more diverse. The regularisers here also accept leading axes, `(..., B, D)`, and then
give one value for each model of a batch of models.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from ebmlab.accel.deferred_checks import require_within
from ebmlab.accel.gradient_norms import gradient_norm
from ebmlab.errors import InputError, require_non_negative, require_positive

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
# A run has diverged once its features or energies exceed this. Both are near 1 in healthy runs.
MAX_ROOT_MEAN_SQUARE = 1000
_MIN_DENOMINATOR = 1e-12


def pairwise_spread(features: Tensor) -> Tensor:
    """Sum the squared differences between all ordered pairs of an example's features.

        Σᵢ Σⱼ (fᵢ - fⱼ)² = 2 D Σᵢ (fᵢ - mean(f))²

    The right-hand side is what is computed, so the cost is linear in D.

    Args:
        features: A tensor of shape `(..., D)`.

    Returns:
        The spread of each example, with shape `(...)`.

    Example:
        >>> pairwise_spread(torch.tensor([[1.0, 3.0], [5.0, 5.0]]))
        tensor([8., 0.])
    """
    # Subtracting one feature first keeps the precision when all of them share a large offset.
    shifted = features - features[..., :1].detach()
    centred = shifted - shifted.mean(-1, keepdim=True)
    return 2 * features.shape[-1] * centred.square().sum(-1)


def theta(features: Tensor, tau: float = 0.95) -> Tensor:
    """Measure the diversity ϑ that a share τ of the examples reach.

    Laakom et al. call features (ϑ, τ)-diverse if ½ Σᵢ Σⱼ (fᵢ - fⱼ)² ≥ ϑ² with probability τ. So ϑ² is the
    (1 - τ) quantile, over the examples, of half the pairwise spread.

    Args:
        features: A float32 or float64 tensor of shape `(..., B, D)`.
        tau: The share τ, in (0, 1].

    Returns:
        ϑ, with shape `(...)`.

    Example:
        >>> theta(torch.tensor([[1.0, 3.0], [0.0, 5.0]]), tau=1.0)  # ϑ of the least diverse example
        tensor(2.)
    """
    require_tau(tau)
    return torch.quantile(pairwise_spread(features) / 2, 1 - tau, dim=-1, interpolation="lower").sqrt()


def require_tau(tau: float) -> None:
    """Raise `InputError` unless `tau` is a valid share of the examples."""
    if not 0 < tau <= 1:
        raise InputError(f"tau must be in (0, 1], not {tau}")


@contextmanager
def capture_features(module: nn.Module, layer: str | None = None) -> Iterator[list[Tensor]]:
    """Record the input of one layer during the forward passes inside a `with` block.

    Args:
        module: The network.
        layer: The name of a submodule, as in `module.named_modules()`. By default it is the last
            `nn.Linear` that the module declares.

    Yields:
        A list that gains the layer's first argument each time that the layer is called. The tensors stay
        in the autograd graph, so a regulariser on them trains the layers below.

    Example:
        >>> from ebmlab.energies import MlpEnergy
        >>> energy = MlpEnergy(width=16)
        >>> with capture_features(energy) as captured:
        ...     energies = energy(torch.randn(5, 2))
        >>> captured[0].shape
        torch.Size([5, 16])
    """
    captured: list[Tensor] = []
    _, submodule = find_feature_layer(module, layer)
    hook = submodule.register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0]))
    try:
        yield captured
    finally:
        hook.remove()


def find_feature_layer(module: nn.Module, layer: str | None) -> tuple[str, nn.Module]:
    """Return the name and the submodule of `layer`, or of the last linear layer if it is None."""
    layers = dict(module.named_modules())
    if layer is None:
        layer = next((name for name in reversed(layers) if isinstance(layers[name], nn.Linear)), None)
    if layer is None or layer not in layers:
        missing = "no linear layer to read features from" if layer is None else f"no layer {layer!r}"
        choices = ", ".join(name for name in layers if name)
        raise InputError(f"{type(module).__name__} has {missing}. Its layers: {choices}")
    return layer, layers[layer]


def apply_regulariser(regulariser: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
    """Compute the regulariser for each model. A user's regulariser gets one model's features at a time.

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
    """Add a diversity regulariser to a loss, and optionally measure how much it matters.

        total = loss + beta × regulariser(features)

    Args:
        loss: A scalar, or one loss for each of several models, with shape `(...)`.
        features: Shape `(B, D)`, or `(..., B, D)` for several models. If the loss is a scalar, the
            regulariser's values are summed over the leading axes.
        regulariser: A function from features to a scalar. Your own function always gets shape `(B, D)`:
            it is called once for each model.
        beta: The regulariser's weight β. If it is 0, the regulariser is not called.
        parameters: The weights that are being trained. Pass them to get a diagnosis, which costs two more
            backward passes (eight under float16) and leaves every `.grad` as it is.

    Returns:
        The total, with the shape of `loss`, and the diagnosis. That is empty without `parameters`, and
        otherwise has two entries:

        - "diversity" is ϑ at τ = 0.95, averaged over the models.
        - "gradient_ratio" is the norm of the added term's gradient divided by the norm of the loss's
          gradient, each taken over all models together. Below about 1e-7, float32 rounds the term away.
          The ratio is measured without underflow or overflow in mixed precision too. If a `GradScaler` has
          already scaled the loss, multiply `beta` by the same scale.

    Example:
        >>> features = torch.tensor([[1.0, 3.0]], requires_grad=True)
        >>> loss = features.sum()
        >>> regulariser = SpreadRegulariser("batch_mean")
        >>> total, diagnosis = regularise(loss, features, regulariser, 0.25, parameters=[features])
        >>> total.item()  # 4 - 0.25 × 8
        2.0
        >>> diagnosis
        {'diversity': 2.0, 'gradient_ratio': 2.0}
    """
    penalty = None
    total = loss
    if beta:
        penalty = apply_regulariser(regulariser, features)
        if loss.ndim == 0 and features.ndim > 2:
            penalty = penalty.sum()
        total = loss + beta * penalty
    if parameters is None:
        return total, {}

    ratio = 0.0
    if penalty is not None:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        # β stays out of the backward pass, where it would make the gradient underflow. The norms are float64.
        ratio = float(abs(beta) * gradient_norm(penalty, trained) / gradient_norm(loss, trained))
    precise_features = features.detach().to(torch.promote_types(features.dtype, torch.float32))
    return total, {"diversity": float(theta(precise_features).mean()), "gradient_ratio": ratio}


def require_bounded(features: Tensor, energies: Tensor | None = None) -> None:
    """Raise `DivergenceError` if the features or the energies have grown too large, or are not finite."""
    _require_small("features", features)
    if energies is not None:
        _require_small("energies", energies)


def _require_small(name: str, values: Tensor) -> None:
    message = f"the root mean square of the {name} is {{:.3g}} (limit {MAX_ROOT_MEAN_SQUARE})"
    require_within(values.detach().square().mean().sqrt(), message, MAX_ROOT_MEAN_SQUARE)


@dataclass(frozen=True)
class SpreadRegulariser:
    """Compute the regulariser of Laakom et al., which is minus the pairwise spread, summed over examples.

        -N × mean over the batch of Σᵢ Σⱼ (fᵢ - fⱼ)²

    The paper sums over the training set, and does not say what to do with a minibatch, so the `reading`
    argument chooses N. As the batch's mean is scaled by a fixed N, β has the same meaning at any batch size.
    The value has no lower bound: larger features lower it, so a large β makes training diverge.

    Args:
        reading: "batch_sum" sets N = 128, which is what a plain sum gives at the paper's batch size.
            "dataset_sum" sets N = `dataset_size`, which is the paper's formula taken literally.
            "batch_mean" sets N = 1.
        dataset_size: The number of training examples. Only "dataset_sum" needs it.

    Example:
        >>> SpreadRegulariser("batch_mean")(torch.tensor([[1.0, 3.0], [5.0, 5.0]]))
        tensor(-4.)
    """

    kind: ClassVar = "regulariser"

    reading: Literal["batch_sum", "dataset_sum", "batch_mean"] = "batch_sum"
    dataset_size: int | None = None

    def __post_init__(self) -> None:
        if self.reading not in ("batch_sum", "dataset_sum", "batch_mean"):
            raise InputError(f"reading must be batch_sum, dataset_sum or batch_mean, not {self.reading!r}")
        if self.reading == "dataset_sum" and (self.dataset_size is None or self.dataset_size < 1):
            raise InputError("reading=dataset_sum needs a positive dataset_size")

    def __call__(self, features: Tensor) -> Tensor:
        """Compute the regulariser.

        Args:
            features: A tensor of shape `(..., B, D)`.

        Returns:
            Values of at most 0, with shape `(...)`.
        """
        counts = {"batch_sum": PAPER_BATCH_SIZE, "dataset_sum": self.dataset_size, "batch_mean": 1}
        examples = counts[self.reading]
        assert examples is not None
        return -examples * pairwise_spread(features).mean(-1)


@dataclass(frozen=True)
class ScaleFreeSpread:
    """Compute a bounded form of the paper's regulariser, which larger features cannot lower.

        -mean over the batch of Σᵢ Σⱼ (fᵢ - fⱼ)² / (2 D ‖f‖²)

    The denominator is the largest spread that features of that norm can have. The fraction corresponds to
    ϑ² / (D A²) in the paper's generalisation bounds, which is the share by which diversity tightens them.

    Example:
        >>> ScaleFreeSpread()(torch.tensor([[1.0, -1.0], [5.0, 5.0]]))
        tensor(-0.5000)
    """

    kind: ClassVar = "regulariser"

    def __call__(self, features: Tensor) -> Tensor:
        """Compute the regulariser.

        Args:
            features: A tensor of shape `(..., B, D)`.

        Returns:
            Values in [-1, 0], with shape `(...)`.
        """
        largest_spread = 2 * features.shape[-1] * features.square().sum(-1)
        return -(pairwise_spread(features) / largest_spread.clamp_min(_MIN_DENOMINATOR)).mean(-1)


@dataclass(frozen=True)
class RepellingTerm:
    """Push the features of different examples apart, with EBGAN's repelling term (Zhao et al. 2017).

    It is the mean, over all pairs of different examples, of the squared cosine between their features.

    Example:
        >>> RepellingTerm()(torch.tensor([[1.0, 0.0], [1.0, 1.0]]))  # they are 45° apart
        tensor(0.5000)
    """

    kind: ClassVar = "regulariser"

    def __call__(self, features: Tensor) -> Tensor:
        """Compute the regulariser.

        Args:
            features: A tensor of shape `(..., B, D)`.

        Returns:
            Values in [0, 1], with shape `(...)`.
        """
        directions = features * features.square().sum(-1, keepdim=True).clamp_min(_MIN_DENOMINATOR).rsqrt()
        return _squared_dot_products(directions) / _count_ordered_pairs(features.shape[-2])


@dataclass(frozen=True)
class Decorrelation:
    """Decorrelate the features, with the redundancy term of Barlow Twins (Zbontar et al. 2021).

    It is the mean, over all pairs of different features, of their squared correlation across the batch.
    Barlow Twins also pulls the diagonal of the correlation matrix to 1. With only one view of each example,
    the diagonal is 1 already.

    Example:
        >>> features = torch.tensor([[1.0, 2.0], [2.0, 4.0], [3.0, 6.0]])  # perfectly correlated
        >>> round(Decorrelation()(features).item(), 3)
        1.0
    """

    kind: ClassVar = "regulariser"

    def __call__(self, features: Tensor) -> Tensor:
        """Compute the regulariser.

        Args:
            features: A tensor of shape `(..., B, D)`.

        Returns:
            Values in [0, 1], with shape `(...)`.
        """
        examples, width = features.shape[-2:]
        centred = features - features.mean(-2, keepdim=True)
        # Batch norm's epsilon, as in Barlow Twins, keeps a nearly constant feature's gradient from exploding.
        standardised = centred * (centred.square().mean(-2, keepdim=True) + 1e-5).rsqrt()
        return _squared_dot_products(standardised.mT) / examples**2 / _count_ordered_pairs(width)


@dataclass(frozen=True)
class VarianceCovariance:
    """Compute the variance and covariance terms of VICReg (Bardes et al. 2022).

        meanᵢ max(0, target - √(Cᵢᵢ + 0.0001)) + covariance_weight × Σ over i ≠ j of Cᵢⱼ² / D

    C is the covariance matrix of the features across the batch.

    Args:
        target: The standard deviation that each feature should at least have.
        covariance_weight: The weight of the second term. The default gives VICReg's proportion of 25 to 1.

    Example:
        >>> VarianceCovariance()(torch.ones(4, 3))  # constant features fall short of the target
        tensor(0.9900)
    """

    kind: ClassVar = "regulariser"

    target: float = 1.0
    covariance_weight: float = 0.04

    def __post_init__(self) -> None:
        require_positive(target=self.target)
        require_non_negative(covariance_weight=self.covariance_weight)

    def __call__(self, features: Tensor) -> Tensor:
        """Compute the regulariser.

        Args:
            features: A tensor of shape `(..., B, D)`.

        Returns:
            Values of at least 0, with shape `(...)`.
        """
        examples, width = features.shape[-2:]
        # With this scale, the dot product of two columns is their covariance.
        centred = (features - features.mean(-2, keepdim=True)) / max(examples - 1, 1) ** 0.5
        deviations = (centred.square().sum(-2) + 1e-4).sqrt()
        shortfall = torch.relu(self.target - deviations).mean(-1)
        return shortfall + self.covariance_weight * _squared_dot_products(centred.mT) / width


# These handle leading axes themselves, so one call serves all models.
_BATCHED_REGULARISERS = (SpreadRegulariser, ScaleFreeSpread, RepellingTerm, Decorrelation, VarianceCovariance)


def _squared_dot_products(rows: Tensor) -> Tensor:
    """Sum the squared dot products over all ordered pairs of different rows."""
    # Both Gram matrices have the same Frobenius norm, so compute the smaller one.
    gram = rows @ rows.mT if rows.shape[-2] <= rows.shape[-1] else rows.mT @ rows
    all_pairs = gram.square().sum((-1, -2))
    each_with_itself = rows.square().sum(-1).square().sum(-1)
    return all_pairs - each_with_itself


def _count_ordered_pairs(count: int) -> int:
    """Count the ordered pairs of different items, but return at least 1, as the result is a divisor."""
    return max(count * (count - 1), 1)
