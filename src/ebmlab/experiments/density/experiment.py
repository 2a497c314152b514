"""The settings of an experiment that fits a density, and the energy that they describe."""

from dataclasses import dataclass

import torch
from torch import nn

from ebmlab.energies import nudge_weights, spectrally_normalise
from ebmlab.errors import InputError, require_positive
from ebmlab.experiments.contract import Experiment, Scores, Setup, State
from ebmlab.losses import SAMPLER_FREE
from ebmlab.randomness import seeded

DENSITY_PARTS = {
    "energy": ("energy",),
    "loss": ("contrastive loss", SAMPLER_FREE),
    "sampler": ("sampler",),
    "regulariser": ("regulariser",),
}


@dataclass(frozen=True, kw_only=True)
class DensityExperiment(Experiment):
    """The defaults are the MNIST protocol. configs/experiment/mnist.yaml explains each setting."""

    steps: int = 28080
    batch_size: int = 128
    learning_rate: float = 1e-4
    cooldown: float = 0.0
    adam_betas: tuple[float, float] = (0.0, 0.999)
    clip_norm: float | None = 0.1
    buffer_size: int = 8192
    restart_rate: float = 0.05
    weight_averaging: float = 0.0
    spectral_norm: bool | float = False
    placebo: bool = False
    feature_layer: str | None = None
    log_every: int = 50

    def __post_init__(self) -> None:
        require_positive(steps=self.steps, log_every=self.log_every)
        require_positive(batch_size=self.batch_size, learning_rate=self.learning_rate)
        if self.clip_norm is not None:
            require_positive(clip_norm=self.clip_norm)
        if not all(0 <= share < 1 for share in (self.weight_averaging, *self.adam_betas)):
            raise InputError("weight_averaging and adam_betas must be in [0, 1)")
        if not 0 <= self.cooldown <= 1:
            raise InputError(f"cooldown must be in [0, 1], not {self.cooldown}")
        if self.spectral_norm:
            require_positive(spectral_norm=self.spectral_norm)

    def rate_at(self, step: int) -> float:
        left = 1 - step / self.steps
        return self.learning_rate * (left / self.cooldown if left < self.cooldown else 1)

    def build_energy(self, setup: Setup) -> nn.Module:
        with seeded(setup.seed, "initialisation"):
            energy = setup.build("energy", input_shape=tuple(setup.data.train.shape[1:]))
            if not isinstance(energy, nn.Module):
                raise InputError(f"the energy must be a torch module, not {type(energy).__name__}")
            if self.placebo:
                nudge_weights(energy)
            return spectrally_normalise(energy, float(self.spectral_norm)) if self.spectral_norm else energy

    def trained_energy(self, setup: Setup, weights: State) -> nn.Module:
        energy = self.build_energy(setup)
        energy.load_state_dict(weights)
        return energy.to(setup.device).eval()

    def with_training_facts(self, scores: Scores, model: State) -> Scores:
        """Add what `DensityLearner.facts` put into the model."""
        scores.metrics["gradient_ratio"] = model["gradient_ratio"]
        if sketches := model.get("sketches"):
            values = torch.stack(list(sketches.values())).numpy()
            scores.arrays["weights"] = {"step": torch.tensor(list(sketches)).numpy(), "sketch": values}
        return scores
