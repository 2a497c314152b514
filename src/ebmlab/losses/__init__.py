"""Losses for energies that are minimised."""
