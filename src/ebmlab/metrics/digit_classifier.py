"""A small MNIST classifier whose weights ship with the package, so that scores compare across machines."""

from importlib.resources import files

import torch
from torch import Tensor, nn

WEIGHTS = files("ebmlab.metrics") / "digit_classifier.pt"


class DigitClassifier(nn.Module):
    """`(B, 1, 28, 28)` in [-1, 1] to ten logits. scripts/train_digit_classifier.py made its weights."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 16, 5),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Conv2d(16, 32, 5),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(512, 64),
            nn.ReLU(),
        )
        self.head = nn.Linear(64, 10)

    @classmethod
    def trained(cls) -> "DigitClassifier":
        classifier = cls()
        with WEIGHTS.open("rb") as file:
            classifier.load_state_dict(torch.load(file, weights_only=True))
        return classifier.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))
