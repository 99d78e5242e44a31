"""Going on with a run: marks, where each stream starts, and the shards of ranks that are gone."""
