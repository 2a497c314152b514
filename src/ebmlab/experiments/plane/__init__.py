"""Densities on the plane."""
