"""Runs: their identity, the one training driver, launching and logging."""

from ebmlab.runs.loggers import CsvLogger, WandbLogger

__all__ = ["CsvLogger", "WandbLogger"]
