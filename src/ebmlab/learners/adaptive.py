"""Train a structured energy in a single run, with an L2 penalty that follows the noise in the labels."""

import math
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from ebmlab.errors import DivergenceError
from ebmlab.fenchel_young import FenchelYoungLoss, StructuredEnergy
from ebmlab.fenchel_young.calculus import tensors
from ebmlab.learners.grid import Rows
from ebmlab.randomness import batch_indices, seeded

# These constants were chosen by cross-validation on the training rows of seven Mulan sets.
DROPOUT = 0.3
PRIOR_STRENGTH = 4.0
LARGEST_SHARE_OF_NOISE = 0.5
ERROR_DECAY = 0.9  # This is the decay of the running mean of the squared error.


@dataclass(frozen=True)
class AdaptiveTraining:
    """Minimises the Fenchel-Young loss with Adam, dropout and an L2 penalty that needs no search.

        first l2 = min(4 s², s / 2), where s² = var(x) · var(y) / (rows · min(features, labels))

    The variances are summed over the columns, so s is about the size of the gradient that random labels would
    give a linear model. The first term is the penalty of a Gaussian prior on the weights. The second applies
    when rows are few for the number of features, where more would remove the signal along with the noise.
    The penalty then stays in proportion to the squared error of recent batches, which starts at var(y). So it
    remains large if the labels are noisy, and fades if they can be fitted.

    Attributes:
        learning_rate: Adam's first learning rate, which falls linearly to zero.
        steps: The number of Adam steps.
        batch_size: The number of rows in each step.
    """

    learning_rate: float
    steps: int
    batch_size: int

    def fit(self, model: StructuredEnergy, x: Rows, y: Tensor, feature_variance: float, seed: int) -> float:
        """Train one of the built-in energies in place, and return the L2 penalty of the last step.

        Args:
            model: A new model, whose `unary` network has one hidden layer.
            x: Centred float32 features, of shape `(N, features)`.
            y: Labels of 0 and 1, of shape `(N, labels)`.
            feature_variance: The sum of the features' variances.
            seed: The seed of the batches and the dropout.

        Raises:
            DivergenceError: The weights did not stay finite.
        """
        rows, labels = y.shape
        first_layer, _, last_layer = cast(nn.Sequential, model.unary)
        features = cast(nn.Linear, first_layer).in_features
        frequencies = y.sum(0) / rows
        with torch.no_grad():
            # Start from each label's frequency. With rare labels, finding it would take most of the steps.
            last_layer.get_parameter("bias").copy_(model.argmax.omega.gradient(frequencies))
        squared_error = float((frequencies * (1 - frequencies)).sum())
        noise = math.sqrt(feature_variance * squared_error / (rows * min(features, labels)))
        first_l2 = noise * min(PRIOR_STRENGTH * noise, LARGEST_SHARE_OF_NOISE)
        l2_per_error = first_l2 / squared_error if squared_error else 0.0

        weights = _Adam([value for name, value in model.named_parameters() if not name.endswith("bias")])
        biases = _Adam([value for name, value in model.named_parameters() if name.endswith("bias")])
        criterion = FenchelYoungLoss()
        with torch.enable_grad(), seeded(seed, "dropout"), last_layer.register_forward_pre_hook(_drop_units):
            for step in range(self.steps):
                batch = batch_indices(rows, self.batch_size, seed, step)
                v = model(x[batch])
                scores = tensors(v)[0]
                scores.retain_grad()
                criterion(model.argmax, v, y[batch]).mean().backward()

                # The gradient of a row's loss in its scores is p - y, so the error costs no further solve.
                assert scores.grad is not None
                batch_error = len(batch) * float(scores.grad.square().sum())
                squared_error = ERROR_DECAY * squared_error + (1 - ERROR_DECAY) * batch_error
                l2 = l2_per_error * squared_error
                if not math.isfinite(l2):
                    break
                rate = self.learning_rate * (1 - step / self.steps)
                weights.step(rate, l2)
                biases.step(rate, 0.0)
        if not (math.isfinite(l2) and all(value.isfinite().all() for value in model.parameters())):
            raise DivergenceError(f"training diverged. Try a learning rate below {self.learning_rate}")
        return l2


def _drop_units(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    """Apply dropout to a layer's input. On a CPU, this is faster than `functional.dropout`."""
    hidden = inputs[0]
    return hidden * torch.rand_like(hidden).ge_(DROPOUT).div_(1 - DROPOUT)


class _Adam:
    """Holds the state of PyTorch's fused Adam.

    `torch.optim.Adam` would import the compiler when it is built, which takes longer than a small fit.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.means = [torch.zeros_like(value) for value in parameters]
        self.squares = [torch.zeros_like(value) for value in parameters]
        self.counts = [torch.zeros(()) for _ in parameters]

    @torch.no_grad()
    def step(self, rate: float, l2: float) -> None:
        """Update the parameters, and clear their gradients."""
        gradients = [value.grad for value in self.parameters if value.grad is not None]
        adam(
            self.parameters,
            gradients,
            self.means,
            self.squares,
            [],
            self.counts,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.99,
            lr=rate,
            weight_decay=l2,
            eps=1e-8,
            maximize=False,
        )
        for value in self.parameters:
            value.grad = None
