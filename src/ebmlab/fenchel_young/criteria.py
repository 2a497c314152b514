"""Fenchel-Young losses as modules that are called like `nn.CrossEntropyLoss`."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from ebmlab.errors import InputError
from ebmlab.fenchel_young.argmax import Argmax
from ebmlab.fenchel_young.calculus import Input, dot, tensors, widened
from ebmlab.fenchel_young.couplings import Bilinear
from ebmlab.fenchel_young.losses import FenchelYoungLoss
from ebmlab.fenchel_young.mappings import entmax, masked, shifted
from ebmlab.fenchel_young.omegas import Omega, Simplex, Tsallis
from ebmlab.fenchel_young.thresholds import solve

Reduction = Literal["mean", "sum", "none"]
TARGET_ROUNDING = 0.02  # of the sum of probabilities, which may have been through bfloat16


class ClassificationLoss(nn.Module):
    """`loss(scores, target, mask=None)`: the Fenchel-Young loss of an Ω, or of a whole `Argmax`.

    Scores are `(C,)`, `(N, C)` or `(N, C, d1, ...)`; an argmax may take a tuple that starts with `(N, C)`.
    The target is class indices, or has the scores' shape: probabilities on the simplex, labels on the box.
    `mask` is True for what is kept: positions if it has no class axis, and otherwise classes.
    Half-precision scores give a float32 loss. The mean of no positions is 0.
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
        self._one_class = isinstance(self.argmax.omega.domain, Simplex)
        self._is_entmax = type(self.argmax.omega) is Tsallis and type(self.argmax.phi) is Bilinear
        self._omega = self.argmax.omega
        if reduction not in ("mean", "sum", "none", "elementwise_mean"):  # the last is the entmax package's
            raise InputError(f"reduction must be mean, sum or none, not {reduction!r}")
        if not 0 <= label_smoothing <= 1:
            raise InputError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
        if (weight is not None or label_smoothing) and not self._one_class:
            raise InputError("weight and label_smoothing need an omega on Simplex()")
        if weight is not None and not (
            isinstance(weight, Tensor) and weight.dim() == 1 and (weight >= 0).all()
        ):
            raise InputError("weight must be a tensor with a number for each class, none negative")
        self.register_buffer("weight", weight)
        self.ignore_index, self.reduction, self.label_smoothing = ignore_index, reduction, label_smoothing

    def forward(self, scores: Input, target: Tensor, mask: Tensor | None = None) -> Tensor:
        first, *others = self._checked(scores, target)
        is_dense, weight = target.shape == first.shape, self.weight
        first, kept = widened(first), None if is_dense else target.long() != self.ignore_index
        if mask is not None:
            first, open_rows = _masked(first, mask)
            kept = open_rows if kept is None else kept & open_rows
        if first.dim() > 2:
            first, target = first.movedim(1, -1), target.movedim(1, -1) if is_dense else target
        if weight is not None and len(weight) != first.shape[-1]:
            raise InputError(f"weight has {len(weight)} entries, but there are {first.shape[-1]} classes")

        shares = kept  # of each position in the mean
        if is_dense:
            target = self._probabilities(target.to(first.dtype), first, kept)
        else:
            assert kept is not None
            target = self._indices(target.long() * kept, first.shape[-1])
            shares = kept if weight is None else weight.to(first)[target] * kept
        if self._is_entmax and not (is_dense or self.label_smoothing):
            losses = _Entmax.apply(first, target.unsqueeze(-1), self._omega)
            losses = losses if weight is None else losses * shares
        else:
            y = target if is_dense else torch.zeros_like(first).scatter_(-1, target.unsqueeze(-1), 1)
            losses = self._dense(first, others, y, mask is not None and not self._one_class)
        losses = losses if kept is None else losses.where(kept, 0)

        if self.reduction == "none":
            return losses
        if self.reduction == "sum":
            return losses.sum()
        if shares is None:
            return losses.sum() / max(losses.numel(), 1)
        total = shares.sum()
        return losses.sum() / (total.clamp_(min=1) if weight is None else total.masked_fill(total == 0, 1))

    def _dense(self, first: Tensor, others: list[Tensor], y: Tensor, drops_labels: bool) -> Tensor:
        total = None
        if drops_labels:
            y = y.masked_fill(first.isneginf(), 0)
        if self.label_smoothing:
            allowed = ~(closed := first.isneginf()) | closed.all(-1, keepdim=True)
            y = y.lerp(allowed.to(y) / allowed.sum(-1, keepdim=True), self.label_smoothing)
        if self.weight is not None:
            # Each class pulls in proportion to its weight, as it does in `cross_entropy`.
            weighted = y * self.weight.to(y)
            total = weighted.sum(-1, keepdim=True)
            y = (weighted / total.masked_fill(total == 0, 1)).where(total > 0, y)
        if isinstance(omega := self._omega, Tsallis) and self._is_entmax:
            first = shifted(first)
            pull = dot(y, first.masked_fill((y == 0) & first.isneginf(), 0))
            losses = _Entmax.apply(first, None, omega) + omega(y) - pull
        else:
            losses = FenchelYoungLoss()(self.argmax, (first, *others) if others else first, y)
        return losses if total is None else losses * total.squeeze(-1)

    def _probabilities(self, y: Tensor, scores: Tensor, kept: Tensor | None) -> Tensor:
        if kept is not None:  # padding may hold anything
            y = y.where(kept.unsqueeze(-1), self._omega.domain.centre(scores))
        if not self._one_class:
            return y
        sums = y.detach().sum(-1, keepdim=True)
        if not ((y >= 0).all() & ((sums - 1).abs() <= TARGET_ROUNDING).all()):
            raise InputError(
                "a target of the scores' shape must be probabilities that sum to 1 over the classes"
            )
        return y / sums

    def _indices(self, target: Tensor, classes: int) -> Tensor:
        # An accelerator checks them as it reads them, and we do not wait for it.
        if target.is_cpu and target.numel():
            least, most = map(int, target.aminmax())
            if least < 0 or most >= classes:
                raise InputError(
                    f"target has the class {least if least < 0 else most}, but the classes are 0 to "
                    f"{classes - 1}, and ignore_index is {self.ignore_index}"
                )
        return target

    def _checked(self, scores: Input, target: Tensor) -> tuple[Tensor, ...]:
        parts = tensors(scores) if isinstance(scores, Tensor | tuple | list) else ()
        if not (parts and isinstance(first := parts[0], Tensor) and first.is_floating_point()):
            raise InputError("scores must be a floating-point tensor")
        shape, axis = first.shape, min(first.dim() - 1, 1)
        if not shape or not shape[axis] or (len(parts) > 1 and (len(shape) > 2 or self._is_entmax)):
            raise InputError(
                f"scores must be (C,), (N, C) or, if one tensor, (N, C, d1, ...), not {tuple(shape)}"
            )
        if not isinstance(target, Tensor):
            raise InputError(f"target must be a tensor, not {type(target).__name__}")
        positions = shape[:axis] + shape[axis + 1 :]
        if target.shape != shape and (target.shape != positions or target.is_floating_point()):
            raise InputError(
                f"scores of shape {tuple(shape)} need integer classes of shape {tuple(positions)}, or a "
                f"target of their own shape, not {target.dtype} of shape {tuple(target.shape)}. "
                f"Classes are axis {axis}"
            )
        return parts


class EntmaxLoss(ClassificationLoss):
    """The loss whose gradient is `entmax(scores, alpha)` less the target. At α = 1 it is cross-entropy."""

    def __init__(
        self,
        alpha: float = 1.5,
        *,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(
            Tsallis(alpha),
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )


class SparsemaxLoss(EntmaxLoss):
    """`EntmaxLoss` at α = 2."""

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


class _Entmax(torch.autograd.Function):
    """Ω's conjugate less the score of each row's class or, with no classes, less the largest score."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, classes: Tensor | None, omega: Tsallis) -> Tensor:
        gaps = shifted(scores)
        p = solve(gaps if omega.scale == 1 else gaps / omega.scale, omega.alpha)
        own = 0 if classes is None else gaps.gather(-1, classes).squeeze(-1)
        losses = gaps.clamp_(min=torch.finfo(gaps.dtype).min).mul_(p).sum(-1).sub_(omega(p)).sub_(own)
        ctx.omega = omega
        ctx.save_for_backward(scores, p, classes)
        return losses

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        scores, p, classes = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative
            p = entmax(scores / ctx.omega.scale, ctx.omega.alpha)
        result = p * (gradient := gradient.unsqueeze(-1))
        return result if classes is None else result.scatter_add_(-1, classes, -gradient), None, None


def _masked(scores: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The scores with -inf where the mask is False, and the positions that have a class left."""
    axis = min(scores.dim() - 1, 1)
    if isinstance(mask, Tensor) and mask.dim() != scores.dim():
        if mask.shape != (positions := scores.shape[:axis] + scores.shape[axis + 1 :]):
            raise InputError(
                f"mask must have the shape {tuple(positions)} for positions, or broadcast to "
                f"{tuple(scores.shape)} with as many axes for classes, not {tuple(mask.shape)}"
            )
        mask = mask.unsqueeze(axis)
    return masked(scores, mask), mask.expand_as(scores).any(axis)
