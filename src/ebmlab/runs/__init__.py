"""Runs: their identity, the one training driver, launching and logging."""

from ebmlab.tracking.client import CsvLogger, WandbLogger

__all__ = ["CsvLogger", "WandbLogger"]
