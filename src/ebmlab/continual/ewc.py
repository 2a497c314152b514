"""Online elastic weight consolidation (Schwarz et al., 2018)."""

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from ebmlab.continual.inputs import TaskInputs
from ebmlab.continual.losses import softmax_loss
from ebmlab.continual.methods import Batch, FineTuning
from ebmlab.errors import InputError, require_positive
from ebmlab.randomness import stream


class OnlineEwc(FineTuning):
    """Fine-tuning plus (strength / 2) Σ F (θ - θ*)², with θ* the weights at the last task's end.

    After each task F becomes `decay` times itself plus the diagonal Fisher information, estimated
    from `samples` of the task's images with labels drawn from the model.
    """

    needs_boundaries = True
    fisher: Tensor
    anchor: Tensor

    def __init__(self, strength: float = 100.0, decay: float = 1.0, samples: int = 200) -> None:
        super().__init__()
        require_positive(strength=strength, samples=samples)
        if not 0 <= decay <= 1:
            raise InputError(f"decay must be from 0 to 1, not {decay}")
        self.strength, self.decay, self.samples = strength, decay, samples

    def allocate(self, inputs: TaskInputs) -> None:
        weights = parameters_to_vector(_trained(inputs))
        self.register_buffer("fisher", torch.zeros_like(weights))
        self.register_buffer("anchor", torch.zeros_like(weights))

    def loss(self, inputs: TaskInputs, batch: Batch) -> tuple[Tensor, Tensor]:
        loss, columns = super().loss(inputs, batch)
        change = parameters_to_vector(_trained(inputs)) - self.anchor
        return loss + self.strength / 2 * torch.dot(self.fisher * change, change), columns

    def end_task(self, inputs: TaskInputs, task: int, seed: int) -> None:
        generator, seen = stream(seed, "fisher", task), inputs.split.seen(task)
        positions = torch.randperm(len(inputs.split.train_rows[task]), generator=generator)[: self.samples]
        weights, training = _trained(inputs), inputs.energy.training
        self.fisher *= self.decay
        inputs.energy.eval()
        with torch.enable_grad():
            for x in inputs.train(task, positions).split(1):
                energies = inputs.energies(x, seen)
                drawn = torch.multinomial((-energies.detach()).softmax(1).cpu(), 1, generator=generator)[0]
                gradients = torch.autograd.grad(
                    softmax_loss(energies, drawn), weights, materialize_grads=True
                )
                gradient = torch.cat([part.flatten() for part in gradients])
                self.fisher.addcmul_(gradient, gradient, value=1 / len(positions))
        inputs.energy.train(training)
        self.anchor.copy_(parameters_to_vector(weights).detach())


def _trained(inputs: TaskInputs) -> list[Tensor]:
    return [parameter for parameter in inputs.energy.parameters() if parameter.requires_grad]
