"""Image generation by contrastive divergence: Laakom et al.'s MNIST experiment."""

from ebmlab.experiments.generation.experiment import Generation

__all__ = ["Generation"]
