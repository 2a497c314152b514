"""Energies that are minimised: lower is likelier."""
