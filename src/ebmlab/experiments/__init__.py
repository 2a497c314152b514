"""Experiments assemble library parts. They hold no mathematics, write no records and know no wandb."""

from ebmlab.experiments.generation import Generation

__all__ = ["Generation"]
