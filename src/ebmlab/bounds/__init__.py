"""Generalisation bounds."""
