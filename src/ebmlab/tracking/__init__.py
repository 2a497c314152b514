"""Everything that uses wandb. It is a view of the run folders, which remain the record of each run."""
