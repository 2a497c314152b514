"""Run a user's own LightningModule, so that it gets the answer that plain Lightning gives."""
