"""What Lightning's Trainer needs to run an experiment: its parts, its batches, callbacks and checkpoints."""

from ebmlab.training.beta import Beta

__all__ = ["Beta"]
