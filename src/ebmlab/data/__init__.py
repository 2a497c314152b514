"""Readers, checked downloads and data sets."""

from ebmlab.data.images import BundledDigits, ImageSet, Mnist

__all__ = ["BundledDigits", "ImageSet", "Mnist"]
