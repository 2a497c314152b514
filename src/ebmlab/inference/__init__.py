"""This package loads a finished run's model, in order to predict, sample or score again."""

from ebmlab.inference.models import Model, RowModel

__all__ = ["Model", "RowModel"]
