"""All of wandb, which is a view of the run folders and never their source."""
