"""Reading the features of any module during its own forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from ebmlab.errors import InputError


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
