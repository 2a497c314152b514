"""The convolutional energy of Laakom et al.'s MNIST experiment."""

from torch import Tensor, nn

from ebmlab.errors import InputError


class MnistEnergy(nn.Module):
    """Four strided convolutions and two linear layers, with Swish: `(B, 1, 28, 28) -> (B,)`.

    The paper's network has `width=32`: 76,993 parameters and 64 features, the input of `head`.
    """

    kind = "energy"

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        if width < 2:
            raise InputError(f"width must be at least 2, not {width}")
        self.trunk = nn.Sequential(
            nn.Conv2d(1, width // 2, 5, stride=2, padding=4),
            nn.SiLU(),
            nn.Conv2d(width // 2, width, 3, stride=2, padding=1),
            nn.SiLU(),
            nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
            nn.SiLU(),
            nn.Conv2d(2 * width, 2 * width, 3, stride=2, padding=1),
            nn.SiLU(),
            nn.Flatten(),
            nn.Linear(8 * width, 2 * width),
            nn.SiLU(),
        )
        self.head = nn.Linear(2 * width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.trunk(x)).squeeze(-1)
