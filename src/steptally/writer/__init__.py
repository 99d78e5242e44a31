"""The writer's side: it takes batches from each run's queue, encodes them and appends them."""
