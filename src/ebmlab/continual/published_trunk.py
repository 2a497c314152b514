"""Load the pretrained CIFAR-100 trunk that Li et al. publish with their code.

The file is Gido van de Ven's, and is under the MIT licence of ShuangLI59/ebm-continual-learning.
"""

from pathlib import Path

import torch
from torch import Tensor

from ebmlab.errors import InputError, MissingDataError
from ebmlab.files.download import download, matches

FILE_NAME = "C3-5x16-bn-s100N"
URL = (
    "https://raw.githubusercontent.com/ShuangLI59/ebm-continual-learning/"
    f"0450d69ac01625c1d227356e5367e002aaae65a4/pretrained_model/{FILE_NAME}"
)
CHECKSUM = "sha256:02e44cf21681d2d1ece1b683bae9a1525cf794f73865a69e32af330bcb4741e9"
CHANNELS = 16


def published_trunk(channels: int) -> dict[str, Tensor]:
    """Return the file's weights under the names that `load_trunk` expects. It is downloaded once."""
    alternative = "To pretrain a trunk instead, set experiment.pretraining=[]."
    if channels != CHANNELS:
        raise InputError(
            f"Li et al.'s trunk has {CHANNELS} channels, and this energy has {channels}. {alternative}"
        )
    try:
        path = download(Path(torch.hub.get_dir(), "checkpoints", FILE_NAME), [URL], CHECKSUM)
    except MissingDataError as error:
        raise MissingDataError(f"Li et al.'s trunk is missing: {error} {alternative}") from None
    # A run's id does not cover this file, so a copy that was put in place by hand must be the same one.
    if not matches(path, CHECKSUM):
        raise InputError(f"{path} is not Li et al.'s trunk, as its checksum differs. Replace it with {URL}.")
    weights = torch.load(path, map_location="cpu", weights_only=True)["state"]
    return {_our_name(name): value for name, value in weights.items()}


def _our_name(name: str) -> str:
    """Translate a name such as convLayer2.bn.weight into that of the same tensor in a `Pretraining`."""
    block, layer, tensor = name.split(".")
    # A `StridedTrunk` standardises its input. Each block then has a convolution, batch norm and a ReLU.
    convolution = 3 * int(block.removeprefix("convLayer")) - 2
    return f"trunk.layers.{convolution if layer == 'conv' else convolution + 1}.{tensor}"
