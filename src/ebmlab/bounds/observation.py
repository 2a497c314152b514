"""Reading a layer of any model on held-out inputs, and leaving the model as it was."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ebmlab.diversity import capture_features
from ebmlab.errors import InputError, require_positive


@dataclass(frozen=True)
class Observation:
    """Its tensors are float64, on the CPU."""

    layer: str
    head: nn.Module
    features: Tensor  # (examples, D)
    outputs: Tensor | None  # (examples, K), if the model gives just the linear head's output, up to sign


def observe(
    model: nn.Module, inputs: Tensor | Sequence[Tensor], layer: str | None, batch_size: int
) -> Observation:
    require_positive(batch_size=batch_size)
    arguments = list(inputs) if isinstance(inputs, Sequence) else [inputs]
    if not all(isinstance(argument, Tensor) and argument.ndim for argument in arguments):
        raise InputError("inputs must be a tensor of examples, or one such tensor for each of the arguments")
    if len(counts := {len(argument) for argument in arguments}) != 1 or 0 in counts:
        raise InputError(f"inputs must have one number of examples, at least 1, not {sorted(counts)}")
    layers = dict(model.named_modules())
    if layer is None:
        layer = next((name for name in reversed(layers) if isinstance(layers[name], nn.Linear)), None)
    device = next(model.parameters(), arguments[0]).device
    modes = {module: module.training for module in layers.values()}
    features, outputs = [], []
    try:
        model.eval()
        with torch.no_grad(), capture_features(model, layer) as captured:
            for batch in zip(*(argument.split(batch_size) for argument in arguments), strict=True):
                output = model(*(argument.to(device) for argument in batch))
                if not captured or len(captured[-1]) != len(batch[0]):
                    raise InputError(f"the model does not call {layer!r} with a row for each example")
                features.append(captured[-1].reshape(len(batch[0]), -1).cpu().double())
                outputs.append(_linear_output(layers[str(layer)], captured[-1], output))
                captured.clear()
    finally:
        model.train(modes[model])  # some layers, such as LoRA's, do work when their mode changes
        for module, mode in modes.items():
            module.training = mode
    if not all(part.isfinite().all() for part in features):
        raise InputError(f"the features that enter {layer!r} are not all finite")
    linear = [output for output in outputs if output is not None]
    joined = torch.cat(linear) if len(linear) == len(outputs) else None
    return Observation(str(layer), layers[str(layer)], torch.cat(features), joined)


def _linear_output(head: nn.Module, features: Tensor, output: object) -> Tensor | None:
    if not (isinstance(head, nn.Linear) and isinstance(output, Tensor) and features.ndim == 2):
        return None
    own, given = head(features).cpu().double(), output.cpu().double()
    if given.numel() != own.numel():
        return None
    given = given.reshape(own.shape)
    return given if torch.allclose(given, own) or torch.allclose(given, -own) else None
