"""Plumbing that knows nothing of runs: threads, forks, warnings, framing and masking."""
