"""Collect any model's features and outputs on a set of examples, without changing the model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ebmlab.diversity import capture_features, find_feature_layer
from ebmlab.errors import InputError, require_positive


@dataclass(frozen=True)
class Observation:
    """Hold what a model computed on a set of examples. The tensors are float64, on the CPU.

    Args:
        layer: The name of the layer that the features enter.
        head: That layer.
        features: Its input, with shape `(examples, D)`.
        outputs: The model's output, with shape `(examples, K)`. It is None unless the head is linear, and
            the model returns just the head's output or its negative.
    """

    layer: str
    head: nn.Module
    features: Tensor
    outputs: Tensor | None


def observe(
    model: nn.Module, inputs: Tensor | Sequence[Tensor], layer: str | None, batch_size: int
) -> Observation:
    """Run the model over `inputs` in evaluation mode, and collect the input of `layer` and the output."""
    require_positive(batch_size=batch_size)
    arguments = _checked_arguments(inputs)
    layer, head = find_feature_layer(model, layer)
    device = next(model.parameters(), arguments[0]).device
    features = []
    outputs = []
    with _evaluation_mode(model), torch.no_grad(), capture_features(model, layer) as captured:
        for batch in zip(*(argument.split(batch_size) for argument in arguments), strict=True):
            rows = len(batch[0])
            output = model(*(argument.to(device) for argument in batch))
            if not captured or len(captured[-1]) != rows:
                raise InputError(f"the model does not call {layer!r} with a row for each example")
            features.append(captured[-1].reshape(rows, -1).cpu().double())
            outputs.append(_output_if_linear(head, captured[-1], output))
            captured.clear()
    if not all(part.isfinite().all() for part in features):
        raise InputError(f"the features that enter {layer!r} are not all finite")
    linear_outputs = [output for output in outputs if output is not None]
    all_linear = len(linear_outputs) == len(outputs)
    return Observation(layer, head, torch.cat(features), torch.cat(linear_outputs) if all_linear else None)


def _checked_arguments(inputs: Tensor | Sequence[Tensor]) -> list[Tensor]:
    """Return one tensor for each of the model's arguments, all with the same number of examples."""
    arguments = list(inputs) if isinstance(inputs, Sequence) else [inputs]
    if not all(isinstance(argument, Tensor) and argument.ndim > 0 for argument in arguments):
        raise InputError(
            "inputs must be a tensor of examples, or one such tensor for each of the model's arguments"
        )
    counts = {len(argument) for argument in arguments}
    if len(counts) != 1 or 0 in counts:
        raise InputError(
            f"all inputs must have the same number of examples, at least 1, but they have {sorted(counts)}"
        )
    return arguments


@contextmanager
def _evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Put the model in evaluation mode, and afterwards give each submodule the mode that it had."""
    was_training = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        # Setting the flags is not enough: some layers, such as LoRA's, do work when their mode changes.
        model.train(was_training[model])
        for module, mode in was_training.items():
            module.training = mode


def _output_if_linear(head: nn.Module, features: Tensor, output: object) -> Tensor | None:
    """Return the model's output if it equals ±head(features) for a linear head, and otherwise None."""
    if not (isinstance(head, nn.Linear) and isinstance(output, Tensor) and features.ndim == 2):
        return None
    head_output = head(features).cpu().double()
    if output.numel() != head_output.numel():
        return None
    model_output = output.cpu().double().reshape(head_output.shape)
    if torch.allclose(model_output, head_output) or torch.allclose(model_output, -head_output):
        return model_output
    return None
