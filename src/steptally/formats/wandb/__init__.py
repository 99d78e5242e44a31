"""Read the `run-*.wandb` files that wandb's own client writes, without importing it."""
