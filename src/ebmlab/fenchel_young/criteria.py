"""Offer Fenchel-Young losses as modules that replace `nn.CrossEntropyLoss`.

As in PyTorch, scores have the shape `(C,)`, `(N, C)` or `(N, C, d1, ...)`, where C counts the classes. A
position is one entry of the other axes, such as one example or one token.
"""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from ebmlab.errors import InputError
from ebmlab.fenchel_young.argmax import Argmax
from ebmlab.fenchel_young.calculus import Input, at_least_float32, dot, exp_remainder, tensors
from ebmlab.fenchel_young.couplings import Bilinear
from ebmlab.fenchel_young.domains import Simplex
from ebmlab.fenchel_young.losses import FenchelYoungLoss
from ebmlab.fenchel_young.mappings import apply_mask, entmax, log_on_support, store_alpha, subtract_maximum
from ebmlab.fenchel_young.omegas import Omega, Tsallis
from ebmlab.fenchel_young.thresholds import solve_entmax

Reduction = Literal["mean", "sum", "none"]
# Target probabilities may miss a sum of 1 by this much, because they may have been through bfloat16.
TARGET_SUM_TOLERANCE = 0.02


class ClassificationLoss(nn.Module):
    """Computes the Fenchel-Young loss of any Ω, with the interface of `nn.CrossEntropyLoss`.

        L(scores, y) = max over p of [<scores, p> - Ω(p)] + Ω(y) - <scores, y>

    Args:
        omega: The regulariser Ω. Or a whole `Argmax`, whose Φ then takes the place of <scores, p>.
        weight: A weight for each class, of shape `(C,)`. It needs an Ω on the simplex.
        ignore_index: The class index that marks a position to leave out, such as padding.
        reduction: `mean`, `sum` or `none`. The mean is weighted as in `nn.CrossEntropyLoss`, except that
            the mean of no positions is 0.
        label_smoothing: The share of the target, from 0 to 1, that is spread evenly over the classes that
            are not masked. It needs an Ω on the simplex.

    Example:
        >>> import torch
        >>> from ebmlab import fenchel_young as fy
        >>> criterion = fy.ClassificationLoss(fy.Shannon(fy.Simplex()))  # this is cross-entropy
        >>> criterion(torch.zeros(3, 2), torch.tensor([0, 1, 1]))
        tensor(0.6931)
    """

    weight: Tensor | None

    def __init__(
        self,
        omega: Omega | Argmax,
        *,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        self.argmax = omega if isinstance(omega, Argmax) else Argmax(Bilinear(), omega)
        self._omega = self.argmax.omega
        self._is_entmax = type(self._omega) is Tsallis and type(self.argmax.phi) is Bilinear
        # The entmax package calls the mean "elementwise_mean".
        if reduction not in ("mean", "sum", "none", "elementwise_mean"):
            raise InputError(f"reduction must be mean, sum or none, not {reduction!r}")
        if not 0 <= label_smoothing <= 1:
            raise InputError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
        if (weight is not None or label_smoothing) and not self._on_simplex:
            raise InputError("weight and label_smoothing need an omega on Simplex()")
        if weight is not None and not _is_class_weight(weight):
            raise InputError("weight must be a tensor with one non-negative number for each class")
        self.register_buffer("weight", weight)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing

    def forward(self, scores: Input, target: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the loss.

        Args:
            scores: A tensor of shape `(C,)`, `(N, C)` or `(N, C, d1, ...)`. If the loss was given an
                `Argmax` whose v is a tuple, pass that tuple, with a first tensor of shape `(C,)` or `(N, C)`.
            target: Class indices, whose shape is that of the scores without the class axis. Or a tensor of
                the scores' own shape, which holds probabilities on the simplex, and labels on the box.
            mask: Booleans that are True for what is kept. Without the class axis, it selects positions. With
                as many axes as the scores, it selects classes, and may broadcast.

        Returns:
            A scalar, or with `reduction="none"` the loss of each position. Half-precision scores give a
            float32 loss.
        """
        scores, *other_inputs = self._check_inputs(scores, target)
        scores = at_least_float32(scores)
        target_is_indices = target.shape != scores.shape

        # `kept` flags the positions that count, and is None if all do.
        kept = target.long() != self.ignore_index if target_is_indices else None
        if mask is not None:
            scores, has_a_class = _mask_scores(scores, mask)
            kept = has_a_class if kept is None else kept & has_a_class

        # From here on, the classes are the last axis.
        if scores.dim() > 2:
            scores = scores.movedim(1, -1)
            if not target_is_indices:
                target = target.movedim(1, -1)
        classes = scores.shape[-1]
        weight = self.weight
        if weight is not None and len(weight) != classes:
            raise InputError(f"weight has {len(weight)} entries, but there are {classes} classes")

        position_weights = kept
        if target_is_indices:
            assert kept is not None
            # Class 0 stands in at the positions that are left out.
            target = target.long().where(kept, 0)
            self._check_indices(target, classes)
            if weight is not None:
                position_weights = weight.to(scores)[target] * kept
        else:
            target = self._dense_target(target.to(scores.dtype), scores, kept)

        has_fixed_alpha = self._is_entmax and self._tensor_alpha is None
        if has_fixed_alpha and target_is_indices and not self.label_smoothing:
            # This fast path never builds the one-hot targets.
            losses = _EntmaxConjugate.apply(scores, target.unsqueeze(-1), self._omega)
            if weight is not None:
                losses = losses * position_weights
        else:
            if target_is_indices:
                target = torch.zeros_like(scores).scatter_(-1, target.unsqueeze(-1), 1)
            if mask is not None and not self._on_simplex:
                # On the box, a masked label is one whose value is unknown, so it must not count as on.
                target = target.masked_fill(scores.isneginf(), 0)
            losses = self._smoothed_and_weighted_losses(scores, other_inputs, target)
        if kept is not None:
            losses = losses.where(kept, 0)
        return self._reduce(losses, position_weights)

    @property
    def _on_simplex(self) -> bool:
        return isinstance(self._omega.domain, Simplex)

    @property
    def _tensor_alpha(self) -> Tensor | None:
        """Return the α of an `EntmaxLoss` that was given a tensor, and otherwise None."""
        return None

    def _smoothed_and_weighted_losses(self, scores: Tensor, other_inputs: list[Tensor], y: Tensor) -> Tensor:
        """Apply label smoothing and class weights to targets of the scores' shape, and return the losses."""
        if self.label_smoothing:
            masked = scores.isneginf()
            allowed = ~masked | masked.all(-1, keepdim=True)
            y = y.lerp(allowed.to(y) / allowed.sum(-1, keepdim=True), self.label_smoothing)
        if self.weight is None:
            return self._losses(scores, other_inputs, y)
        # Each class pulls in proportion to its weight, as it does in `cross_entropy`. The weighted target is
        # scaled back onto the simplex, and its total multiplies the loss instead.
        weighted = y * self.weight.to(y)
        total = weighted.sum(-1, keepdim=True)
        y = (weighted / total.masked_fill(total == 0, 1)).where(total > 0, y)
        return self._losses(scores, other_inputs, y) * total.squeeze(-1)

    def _losses(self, scores: Tensor, other_inputs: list[Tensor], y: Tensor) -> Tensor:
        """Return the Fenchel-Young loss of each position, for targets y in the domain."""
        if self._tensor_alpha is not None:
            return _entmax_losses_by_autograd(scores, y, self._tensor_alpha)
        if self._is_entmax:
            scores = subtract_maximum(scores)
            target_score = _expected_score(y, scores)
            return _EntmaxConjugate.apply(scores, None, self._omega) + self._omega(y) - target_score
        v = (scores, *other_inputs) if other_inputs else scores
        return FenchelYoungLoss()(self.argmax, v, y)

    def _reduce(self, losses: Tensor, position_weights: Tensor | None) -> Tensor:
        """Apply the reduction. A mean divides by the total of `position_weights`, which are 1 if None."""
        if self.reduction == "none":
            return losses
        if self.reduction == "sum":
            return losses.sum()
        if position_weights is None:
            return losses.sum() / max(losses.numel(), 1)
        total = position_weights.sum()
        if self.weight is None:
            return losses.sum() / total.clamp_(min=1)
        return losses.sum() / total.masked_fill(total == 0, 1)

    def _dense_target(self, y: Tensor, scores: Tensor, kept: Tensor | None) -> Tensor:
        """Prepare a target of the scores' shape. On the simplex, check it and make it sum to exactly one."""
        if kept is not None:
            # The target of a padded position may hold anything, so replace it by a valid one.
            y = y.where(kept.unsqueeze(-1), self._omega.domain.centre(scores))
        if not self._on_simplex:
            return y
        sums = y.detach().sum(-1, keepdim=True)
        if not ((y >= 0).all() & ((sums - 1).abs() <= TARGET_SUM_TOLERANCE).all()):
            raise InputError(
                "a target of the scores' shape must be probabilities that sum to 1 over the classes"
            )
        return y / sums

    def _check_indices(self, target: Tensor, classes: int) -> None:
        # An accelerator checks the indices when it uses them, and reading them here would wait for it.
        if not target.is_cpu or not target.numel():
            return
        smallest, largest = map(int, target.aminmax())
        if smallest < 0 or largest >= classes:
            raise InputError(
                f"target has the class {smallest if smallest < 0 else largest}, but the classes are 0 to "
                f"{classes - 1}, and ignore_index is {self.ignore_index}"
            )

    def _check_inputs(self, scores: Input, target: Tensor) -> tuple[Tensor, ...]:
        """Check the types and shapes of the arguments, and return the scores as a tuple of tensors."""
        inputs = tensors(scores) if isinstance(scores, Tensor | tuple | list) else ()
        if not inputs or not isinstance(inputs[0], Tensor) or not inputs[0].is_floating_point():
            raise InputError("scores must be a floating-point tensor")
        shape = inputs[0].shape
        if not shape or not shape[_class_axis(shape)]:
            raise InputError(
                f"scores must have shape (C,), (N, C) or (N, C, d1, ...) with C ≥ 1, not {tuple(shape)}"
            )
        if len(inputs) > 1 and self._is_entmax:
            raise InputError(f"scores must be one tensor for an entmax loss, not a tuple of {len(inputs)}")
        if len(inputs) > 1 and len(shape) > 2:
            raise InputError(
                f"the first tensor of a tuple of scores must have shape (C,) or (N, C), not {tuple(shape)}"
            )
        if not isinstance(target, Tensor):
            raise InputError(f"target must be a tensor, not {type(target).__name__}")
        positions = _positions_shape(shape)
        if target.shape != shape and (target.shape != positions or target.is_floating_point()):
            raise InputError(
                f"scores of shape {tuple(shape)} need integer classes of shape {tuple(positions)}, or a "
                f"target of their own shape, not {target.dtype} of shape {tuple(target.shape)}. "
                f"The classes are on axis {_class_axis(shape)}"
            )
        return inputs


class EntmaxLoss(ClassificationLoss):
    """Computes the loss that goes with `entmax`, as cross-entropy goes with softmax.

    It is the Fenchel-Young loss of `Tsallis(alpha)`, so its gradient is `entmax(scores, alpha)` minus the
    target. At α = 1 it equals cross-entropy, minus the entropy of a soft target.

    Args:
        alpha: A number of at least 1, or a tensor that holds one such number. Pass an `nn.Parameter` to give
            it a gradient. With class indices as targets, the loss never rises with α, so keep a learnt α
            bounded.
        weight: A weight for each class, of shape `(C,)`.
        ignore_index: The class index that marks a position to leave out, such as padding.
        reduction: `mean`, `sum` or `none`.
        label_smoothing: The share of the target, from 0 to 1, that is spread evenly over the classes.

    Example:
        >>> import torch
        >>> from ebmlab import fenchel_young as fy
        >>> scores = torch.tensor([[1.0, 0.5, -1.0]], requires_grad=True)
        >>> fy.EntmaxLoss(alpha=1.5)(scores, torch.tensor([0])).backward()
        >>> scores.grad
        tensor([[-0.3260,  0.3260,  0.0000]])
    """

    def __init__(
        self,
        alpha: float | Tensor = 1.5,
        *,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        if isinstance(alpha, Tensor) and alpha.numel() != 1:
            raise InputError(f"a loss takes a single alpha, not a tensor of shape {tuple(alpha.shape)}")
        super().__init__(
            # With a tensor α, this Ω only checks the first value and supplies the domain.
            Tsallis(alpha.item() if isinstance(alpha, Tensor) else alpha),
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
        if isinstance(alpha, Tensor):
            self.alpha = store_alpha(alpha)

    @property
    def _tensor_alpha(self) -> Tensor | None:
        return getattr(self, "alpha", None)


class SparsemaxLoss(EntmaxLoss):
    """Computes the loss that goes with `sparsemax`, which is `EntmaxLoss` at α = 2.

    The loss is exactly zero once the target's score leads every other by at least 1.

    Args:
        weight: A weight for each class, of shape `(C,)`.
        ignore_index: The class index that marks a position to leave out, such as padding.
        reduction: `mean`, `sum` or `none`.
        label_smoothing: The share of the target, from 0 to 1, that is spread evenly over the classes.

    Example:
        >>> import torch
        >>> from ebmlab import fenchel_young as fy
        >>> scores = torch.tensor([[0.0, 0.0], [1.0, 0.0]])
        >>> fy.SparsemaxLoss(reduction="none")(scores, torch.tensor([0, 0]))
        tensor([0.2500, 0.0000])
    """

    def __init__(
        self,
        *,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(
            2, weight=weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
        )


class _EntmaxConjugate(torch.autograd.Function):
    """Computes the conjugate of a Tsallis Ω, minus the score of each row's class, which gives the loss.

    With `classes=None` it computes the conjugate alone, and the scores must have a maximum of 0 in each row.
    """

    @staticmethod
    def forward(ctx: Any, scores: Tensor, classes: Tensor | None, omega: Tsallis) -> Tensor:
        shifted = subtract_maximum(scores)
        p = solve_entmax(shifted if omega.scale == 1 else shifted / omega.scale, omega.alpha)
        target_score = 0 if classes is None else shifted.gather(-1, classes).squeeze(-1)
        # The clamp stops a masked class from giving -inf times 0.
        expected_score = shifted.clamp_(min=torch.finfo(shifted.dtype).min).mul_(p).sum(-1)
        ctx.omega = omega
        ctx.save_for_backward(scores, p, classes)
        return expected_score.sub_(omega(p)).sub_(target_score)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        scores, p, classes = ctx.saved_tensors
        if torch.is_grad_enabled():
            # A second derivative is wanted, so compute p again with a graph.
            p = entmax(scores / ctx.omega.scale, ctx.omega.alpha)
        gradient = gradient.unsqueeze(-1)
        scores_gradient = p * gradient
        if classes is not None:
            scores_gradient.scatter_add_(-1, classes, -gradient)
        return scores_gradient, None, None


def _entmax_losses_by_autograd(scores: Tensor, y: Tensor, alpha: Tensor) -> Tensor:
    """Return the entmax loss of each position in a form that autograd can also differentiate in α."""
    alpha = alpha.to(scores).reshape(())
    scores = subtract_maximum(scores)
    p = entmax(scores, alpha)
    conjugate = _expected_score(p, scores) - _tsallis(p, alpha)
    return conjugate + _tsallis(y, alpha) - _expected_score(y, scores)


def _tsallis(p: Tensor, alpha: Tensor) -> Tensor:
    """Return (Σ p^α - 1) / (α (α - 1)), in a form whose value and derivatives stay accurate down to α = 1."""
    log_p = log_on_support(p)
    x = (alpha - 1) * log_p
    # Since p sums to one, Σ p^α - 1 = Σ p (exp(x) - 1), and exp(x) - 1 = x (1 + x · exp_remainder(x)).
    return dot(p, log_p * (1 + x * exp_remainder(x))) / alpha


def _expected_score(p: Tensor, scores: Tensor) -> Tensor:
    """Return <p, scores>, to which a masked class adds nothing as long as its p is 0."""
    return dot(p, scores.masked_fill((p == 0) & scores.isneginf(), 0))


def _is_class_weight(weight: object) -> bool:
    return isinstance(weight, Tensor) and weight.dim() == 1 and bool((weight >= 0).all())


def _class_axis(shape: torch.Size) -> int:
    return 0 if len(shape) == 1 else 1


def _positions_shape(shape: torch.Size) -> tuple[int, ...]:
    """Return the shape of the scores without the class axis."""
    axis = _class_axis(shape)
    return shape[:axis] + shape[axis + 1 :]


def _mask_scores(scores: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scores with -inf where the mask is False, and flags for the positions with a class left."""
    axis = _class_axis(scores.shape)
    if isinstance(mask, Tensor) and mask.dim() != scores.dim():
        positions = _positions_shape(scores.shape)
        if mask.shape != positions:
            raise InputError(
                f"mask has shape {tuple(mask.shape)}, but it must have shape {tuple(positions)} for "
                f"positions. For classes, it must have {scores.dim()} axes, and broadcast to "
                f"{tuple(scores.shape)}"
            )
        mask = mask.unsqueeze(axis)
    return apply_mask(scores, mask), mask.expand_as(scores).any(axis)
