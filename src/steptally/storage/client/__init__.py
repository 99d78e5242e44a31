"""The caller's line to its writer: starting it, asking it, and restarting it."""
