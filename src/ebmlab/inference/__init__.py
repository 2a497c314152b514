"""Using a finished run: loading its model, predicting, sampling and scoring it again."""

from ebmlab.inference.models import Model, RowModel

__all__ = ["Model", "RowModel"]
