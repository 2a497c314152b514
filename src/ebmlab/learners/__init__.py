"""Batched grids, closed forms and baselines."""
