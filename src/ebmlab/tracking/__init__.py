"""This package holds everything that uses wandb."""
