"""Find the features of the real examples, in a step that may also run negatives through the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ebmlab.diversity import capture_features
from ebmlab.errors import InputError

Rows = Literal["all", "first", "last"]  # where in a pass the real examples are
MIN_CORRELATION = 0.5
ROUNDING = 1e-9


@dataclass(frozen=True)
class Pass:
    """A pass is one call of the feature layer."""

    features: Tensor
    source: Tensor | None  # the first input of any layer before it that has the shape of the batch's examples


class Step:
    """Watch the forward passes of one step."""

    def __init__(self, batch: object) -> None:
        tensors: list[Tensor] = []
        apply_to_collection(batch, Tensor, tensors.append, allow_frozen=True)
        # The examples are taken to be the batch's largest tensor, and the others to be labels or masks.
        self.examples = max((x for x in tensors if x.ndim and x.numel()), key=Tensor.numel, default=None)
        self.size = 0 if self.examples is None else len(self.examples)
        self._features: list[Tensor] = []
        self._sources: dict[int, Tensor] = {}

    @contextmanager
    def watching(self, module: nn.Module, feature_layer: str | None) -> Iterator[None]:
        with capture_features(module, feature_layer) as self._features:
            hook = register_module_forward_pre_hook(self._note_input)
            try:
                yield
            finally:
                hook.remove()

    def passes(self) -> list[Pass]:
        return [Pass(features, self._sources.get(i)) for i, features in enumerate(self._features)]

    def passes_behind(self, loss: Tensor) -> list[Pass]:
        """Return the passes that the loss is computed from, which leaves out those of a sampler."""
        learnt = [one for one in self.passes() if one.features.requires_grad]
        if len(learnt) < 2:
            return learnt
        graph = _graph_of(loss)
        return [one for one in learnt if one.features.grad_fn in graph] or learnt

    def find_real(self, passes: list[Pass]) -> tuple[int, Rows]:
        """Return which pass, and which of its rows, hold the real examples. Raise if that is not clear."""
        if len(passes) == 1 and not self._may_stack_negatives(passes[0]):
            return 0, "all"
        ranked = sorted(self._distances(passes))
        if ranked:
            distance, number, rows = ranked[0]
            stands_out = len(ranked) == 1 or distance + ROUNDING < ranked[1][0] / 2
            if distance < 1 - MIN_CORRELATION and stands_out:
                return number, rows
        fitting = [number for number, one in enumerate(passes) if len(one.features) == self.size]
        if len(fitting) == 1 and not any(map(self._may_stack_negatives, passes)):
            return fitting[0], "all"
        sizes = ", ".join(str(len(one.features)) for one in passes)
        raise InputError(
            f"β acts on the features of the real examples, and it is not clear which those are: a batch of "
            f"{self.size} makes passes of {sizes} rows. Set callbacks.beta.real_pass to that pass, counting "
            "from 0, and callbacks.beta.real_rows to all, first or last."
        )

    def select(self, features: Tensor, rows: Rows) -> Tensor:
        """Return those rows of a pass's features, with shape `(rows, D)`."""
        if rows != "all":
            features = features[: self.size] if rows == "first" else features[-self.size :]
        return features.flatten(1).float()

    def _note_input(self, _: nn.Module, inputs: tuple[Any, ...]) -> None:
        if self.examples is None or len(self._features) in self._sources:
            return
        for x in inputs:
            if isinstance(x, Tensor) and x.ndim and x.shape[1:].numel() == self.examples.shape[1:].numel():
                self._sources[len(self._features)] = x.detach()
                return

    def _may_stack_negatives(self, one: Pass) -> bool:
        """Return whether a pass has more rows than the batch, other than several for each example."""
        rows = len(one.features if one.source is None else one.source)
        return rows > self.size > 0

    def _distances(self, passes: list[Pass]) -> Iterator[tuple[float, int, Rows]]:
        """Yield 1 minus the correlation between the batch and each block of inputs that could be it."""
        for number, one in enumerate(passes):
            if one.source is None or self.examples is None:
                continue
            places: tuple[Rows, ...] = ()
            if len(one.source) == self.size:
                places = ("all",)
            elif len(one.source) == len(one.features) > self.size:
                places = ("first", "last")
            for rows in places:
                block = one.source[-self.size :] if rows == "last" else one.source[: self.size]
                yield 1 - _correlation(block, self.examples), number, rows


def _correlation(a: Tensor, b: Tensor) -> float:
    """Correlate two batches, without what all examples share. Rescaling or slight noise barely changes it."""
    a, b = (x.detach().cpu().double().reshape(len(x), -1) for x in (a, b))
    return float(torch.cosine_similarity((a - a.mean(0)).flatten(), (b - b.mean(0)).flatten(), dim=0))


def _graph_of(loss: Tensor) -> set[Any]:
    nodes: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return nodes
