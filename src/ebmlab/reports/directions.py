"""Tell from a metric's name whether higher or lower is better, where the name leaves no doubt."""

import re
from typing import Literal

Better = Literal["higher", "lower"]


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LOSSES = _words("loss losses error errors err")
_LOWER = _LOSSES | _words("nll mse mae rmse mape perplexity ppl bpd bpc fid kid lpips wer cer eer ece brier")
_HIGHER = _words(
    "acc accuracy f1 auc auroc auprc aupr precision recall map iou miou dice r2 psnr ssim bleu rouge ndcg mrr"
    " mcc reward success"
)
# These words say where or how a metric was measured, and leave its direction as it is.
_QUALIFIERS = _words(
    "train training val valid validation dev eval test epoch step mean avg average median total best final"
    " last ema macro micro weighted top k at score rate percent pct"
)
# With one of these, the name is that of a spread, a change or an opposite, whose direction may be another.
_MODIFIERS = _words(
    "neg negative negated minus inv inverse std stdev sd sem var variance delta diff change gap drop"
    " reduction decrease improvement gain"
)


def direction_from_name(name: str) -> Better | None:
    """Return the direction that a metric's name implies, or None if it is not clear.

    The last word decides, not counting numbers and words such as "val" or "epoch". So `loss/val` and
    `top1_acc` are clear, while `loss_weight`, `std_acc` and `neg_loss` are not.
    """
    words = _split(name)
    is_subtracted = re.match(r"\s*(1|100)?\s*-", name)  # as in "1 - acc"
    is_a_time = "best" in words and words[-1] in ("epoch", "step")  # as in "best_acc_epoch"
    if is_subtracted or is_a_time or not _MODIFIERS.isdisjoint(words):
        return None
    words = [word for word in words if word not in _QUALIFIERS]
    if not words:
        return None
    if words[-1] in _LOSSES:  # even "dice_loss"
        return "lower"
    # In a name such as "loss/dice", the last word may only say which loss it is.
    if words[-1] in _HIGHER and _LOWER.isdisjoint(words):
        return "higher"
    if words[-1] in _LOWER and _HIGHER.isdisjoint(words):
        return "lower"
    return None


def _split(name: str) -> list[str]:
    """Split a name into lower-case words, without numbers such as those of `acc@5`, `top1` and `fid50k`."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name)  # "valLoss" has two words, but "mAP" has one
    words = re.findall(r"[^\W_]+", spaced.lower())
    words = [word if word in _HIGHER else re.sub(r"\d+k?$", "", word) for word in words]
    return [word for word in words if word]


def sign_of(better: Better | None) -> int:
    """Return the factor that turns a difference into a gain: 1, -1, or 0 if neither direction is better."""
    return {"higher": 1, "lower": -1, None: 0}[better]
